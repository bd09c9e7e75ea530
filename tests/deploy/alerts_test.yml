# For `promtool test rules`. Each case has a neighbour that must stay quiet.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: busy GPUs with idle SMs, but not working, waiting, free or uncounted ones
    interval: 1m
    input_series:
      - {series: 'temper_gpu_busy_ratio{job_id="slow",gpu="0"}', values: 0.98x30}
      - {series: 'temper_gpu_sm_active_ratio{job_id="slow",gpu="0"}', values: 0.25x30}
      - {series: 'temper_gpu_busy_ratio{job_id="fast",gpu="1"}', values: 1x30}
      - {series: 'temper_gpu_sm_active_ratio{job_id="fast",gpu="1"}', values: 0.9x30}
      - {series: 'temper_gpu_busy_ratio{job_id="loading",gpu="2"}', values: 0x30}
      - {series: 'temper_gpu_sm_active_ratio{job_id="loading",gpu="2"}', values: 0x30}
      - {series: 'temper_gpu_busy_ratio{gpu="3"}', values: 1x30}
      - {series: 'temper_gpu_sm_active_ratio{gpu="3"}', values: 0x30}
      - {series: 'temper_gpu_busy_ratio{job_id="a100",gpu="4"}', values: 1x30}
    alert_rule_test:
      - {alertname: TemperGpuBusyButIdle, eval_time: 9m}
      - alertname: TemperGpuBusyButIdle
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job_id: slow, severity: warning}
            exp_annotations:
              summary: The GPUs of job slow look busy, but only 25% of their SMs work.
              action: Run `temper profile slow`.

  - name: a stalled job, but not a slow, new, exporting or ended one
    interval: 1m
    input_series:
      - {series: 'temper_job_step{job_id="stalled"}', values: 1 2 3 4x30}
      - {series: 'temper_job_steps{job_id="stalled"}', values: 99x33}
      - {series: 'temper_job_step{job_id="slow"}', values: 1x9 2x9 3x9}
      - {series: 'temper_job_steps{job_id="slow"}', values: 99x29}
      - {series: 'temper_job_step{job_id="new"}', values: _x18 1x10}
      - {series: 'temper_job_steps{job_id="new"}', values: _x18 99x10}
      - {series: 'temper_job_step{job_id="exporting"}', values: 99x30}
      - {series: 'temper_job_steps{job_id="exporting"}', values: 99x30}
      - {series: 'temper_job_step{job_id="ended"}', values: 7x10 stale}
      - {series: 'temper_job_steps{job_id="ended"}', values: 99x10 stale}
    alert_rule_test:
      - {alertname: TemperJobStalled, eval_time: 16m}
      - alertname: TemperJobStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: stalled, severity: critical}
            exp_annotations:
              summary: Job stalled has made no step for 15 minutes.
              action: Read `temper get stalled` and its log.

  - name: low fill, but not the short step at an epoch's end
    interval: 1m
    input_series:
      - {series: 'temper_job_fill_ratio{job_id="loose"}', values: 0.5x30}
      - {series: 'temper_job_fill_ratio{job_id="tight"}', values: 0.99x14 0.1 0.99x14}
    alert_rule_test:
      - alertname: TemperLowFill
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job_id: loose, severity: warning}
            exp_annotations:
              summary: Job loose fills 50% of its micro-batches.
              action: Raise training.tokens_per_micro_batch, or lower data.max_length.

  - name: a failed save, for half an hour
    interval: 1m
    input_series:
      - {series: 'temper_checkpoint_failures_total{instance="a"}', values: 0x4 1x60}
      - {series: 'temper_checkpoint_failures_total{instance="restarted"}', values: 3x4 0x60}
    alert_rule_test:
      - alertname: TemperCheckpointsFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A checkpoint could not be saved on a.
              action: Check the shared file system's space and permissions.
      - {alertname: TemperCheckpointsFailing, eval_time: 40m}

  - name: a lost worker, but not one that left
    interval: 1m
    input_series:
      - {series: 'temper_workers{state="lost"}', values: 0x4 2x9}
      - {series: 'temper_workers{state="left"}', values: 8x14}
    alert_rule_test:
      - {alertname: TemperWorkerLost, eval_time: 4m}
      - alertname: TemperWorkerLost
        eval_time: 8m
        exp_alerts:
          - exp_labels: {state: lost, severity: warning}
            exp_annotations:
              summary: "Workers that went silent without saying goodbye: 2."
              action: "`temper workers` names them."

  - name: a faulty GPU, also when its job ends
    interval: 1m
    input_series:
      - {series: 'temper_gpu_healthy{instance="a",gpu="0"}', values: 1x9}
      - {series: 'temper_gpu_healthy{instance="a",gpu="1",job_id="j"}', values: 0 0 stale}
      - {series: 'temper_gpu_healthy{instance="a",gpu="1"}', values: _ _ 0x7}
    alert_rule_test:
      - alertname: TemperGpuUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "1", severity: warning}
            exp_annotations:
              summary: GPU 1 of a is not offered to jobs.
              action: "`temper workers` gives the fault."

  - name: a controller that is down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="temper-controller"}', values: 1 0 1 1 0x9}
    alert_rule_test:
      - {alertname: TemperControllerDown, eval_time: 3m}
      - alertname: TemperControllerDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The controller cannot be scraped.
              action: Start it again. Running jobs go on meanwhile.

  - name: the troubles of a shared cluster, and not before their time
    interval: 1m
    input_series:
      - {series: 'temper_workers{state="set_aside"}', values: 0x9 1x80}
      - {series: 'temper_guarantee_shortfall_ranks', values: 1x90}
      - {series: 'temper_queued_jobs{reason="fleet_too_small"}', values: 1x90}
      - {series: 'temper_webhook_delay_seconds', values: 0+60x90}
      - {series: 'temper_database_failures_total', values: 3x9 4+1x80}
      - {series: 'temper_config_valid', values: 1x9 0x80}
      - {series: 'temper_certificate_expiry_timestamp_seconds', values: 605400x90}
      - {series: 'temper_queued_jobs{reason="devices"}', values: 50x90}
    alert_rule_test:
      - {alertname: TemperWorkerSetAside, eval_time: 5m}
      - alertname: TemperWorkerSetAside
        eval_time: 12m
        exp_alerts:
          - exp_labels: {state: set_aside, severity: warning}
            exp_annotations:
              summary: "Workers on which jobs fail through no fault of their own: 1."
              action: "`temper workers` gives the reason, and `temper undrain` puts one back."
      - {alertname: TemperGuaranteesExceedFleet, eval_time: 29m}
      - alertname: TemperGuaranteesExceedFleet
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Guaranteed ranks that the workers in service lack: 1."
              action: Bring workers back, or lower the teams' guarantees.
      - {alertname: TemperJobCannotRun, eval_time: 59m}
      - alertname: TemperJobCannotRun
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Jobs that are larger than the fleet or their quota: 1."
              action: "`temper list --state queued` names them."
      - {alertname: TemperWebhookBehind, eval_time: 14m}
      - alertname: TemperWebhookBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A webhook's receiver has taken nothing for 15 minutes.
              action: The controller's log names the team. Messages are kept for three days.
      - {alertname: TemperDatabaseFailing, eval_time: 8m}
      - alertname: TemperDatabaseFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The controller cannot write its database, so no job starts or stops.
              action: Make room on the disk of its --state-dir.
      - {alertname: TemperConfigInvalid, eval_time: 13m}
      - alertname: TemperConfigInvalid
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The controller is ignoring a change to its file or its certificate.
              action: Its log says what is wrong.
      - {alertname: TemperCertificateExpiring, eval_time: 9m}
      - alertname: TemperCertificateExpiring
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The controller's certificate expires within a week.
              action: Replace its two files. No restart is needed.
