groups:
  - name: temper
    rules:
      - alert: TemperGpuBusyButIdle
        expr: >
          avg by (job_id) (avg_over_time(temper_gpu_sm_active_ratio{job_id!=""}[5m])) < 0.5
          and avg by (job_id) (avg_over_time(temper_gpu_busy_ratio[5m])) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The GPUs of job {{ $labels.job_id }} look busy, but only
            {{ $value | humanizePercentage }} of their SMs work.
          action: Run `temper profile {{ $labels.job_id }}`.

      # A job that has made its last step may take long to export.
      - alert: TemperJobStalled
        expr: >
          max by (job_id) (
            (changes(temper_job_step[15m]) == 0)
            and temper_job_step offset 15m
            and temper_job_step < temper_job_steps
          )
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} has made no step for 15 minutes.
          action: Read `temper get {{ $labels.job_id }}` and its log.

      - alert: TemperLowFill
        expr: max by (job_id) (avg_over_time(temper_job_fill_ratio[10m])) < 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_id }} fills {{ $value | humanizePercentage }} of its micro-batches.
          action: Raise training.tokens_per_micro_batch, or lower data.max_length.

      - alert: TemperCheckpointsFailing
        expr: increase(temper_checkpoint_failures_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A checkpoint could not be saved on {{ $labels.instance }}.
          action: Check the shared file system's space and permissions.

      - alert: TemperWorkerLost
        expr: temper_workers{state="lost"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Workers that went silent without saying goodbye: {{ $value }}."
          action: "`temper workers` names them."

      - alert: TemperGpuUnhealthy
        expr: min by (instance, gpu) (temper_gpu_healthy) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} is not offered to jobs.
          action: "`temper workers` gives the fault."

      - alert: TemperControllerDown
        expr: absent(up{job="temper-controller"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The controller cannot be scraped.
          action: Start it again. Running jobs go on meanwhile.
