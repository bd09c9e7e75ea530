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

      - alert: TemperWorkerSetAside
        expr: temper_workers{state="set_aside"} > 0
        labels: {severity: warning}
        annotations:
          summary: "Workers on which jobs fail through no fault of their own: {{ $value }}."
          action: "`temper workers` gives the reason, and `temper undrain` puts one back."

      - alert: TemperGuaranteesExceedFleet
        expr: temper_guarantee_shortfall_ranks > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Guaranteed ranks that the workers in service lack: {{ $value }}."
          action: Bring workers back, or lower the teams' guarantees.

      - alert: TemperJobCannotRun
        expr: sum(temper_queued_jobs{reason=~".*_too_small"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Jobs that are larger than the fleet or their quota: {{ $value }}."
          action: "`temper list --state queued` names them."

      - alert: TemperWebhookBehind
        expr: temper_webhook_delay_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: A webhook's receiver has taken nothing for 15 minutes.
          action: The controller's log names the team. Messages are kept for three days.

      - alert: TemperDatabaseFailing
        expr: increase(temper_database_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The controller cannot write its database, so no job starts or stops.
          action: Make room on the disk of its --state-dir.

      - alert: TemperConfigInvalid
        expr: temper_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The controller is ignoring a change to its file or its certificate.
          action: Its log says what is wrong.

      - alert: TemperCertificateExpiring
        expr: temper_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: The controller's certificate expires within a week.
          action: Replace its two files. No restart is needed.
