# A Prometheus rule file. The chart makes a PrometheusRule of it, and tests/data/alert-tests.yaml fires each alert.
groups:
  - name: kuberl
    rules:
      - alert: KubeRLOperatorAway
        expr: absent(kuberl_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No KubeRL operator is acting. Lost pods are not replaced, and KubeRLJobStalled cannot fire."
      # From the operator, so that it fires when the coordinator is down too.
      - alert: KubeRLJobStalled
        expr: |
          label_replace(
            max by (job_namespace, rljob) (changes(kuberl_operator_job_step[5m])) == 0
            and on (job_namespace, rljob) kuberl_operator_job_phase{phase=~"Running|Restarting"},
            "namespace", "$1", "job_namespace", "(.*)")
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has stopped finishing steps. See `kuberl status`."
      - alert: KubeRLEntropyCollapsed
        expr: |
          max by (namespace, rljob) (kuberl_entropy_nats) < 0.05
          and max by (namespace, rljob) (kuberl_entropy_nats)
            < 0.25 * max by (namespace, rljob) (max_over_time(kuberl_entropy_nats[1d]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has stopped exploring. Try a higher algorithm.clipHigh."
      - alert: KubeRLLogprobGapGrowing
        expr: |
          max by (namespace, rljob) (avg_over_time(kuberl_logprob_gap_nats[10m])) > 0.05
          and max by (namespace, rljob) (avg_over_time(kuberl_logprob_gap_nats[10m]))
            > 2 * min by (namespace, rljob) (quantile_over_time(0.1, kuberl_logprob_gap_nats[6h]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Trainer and sampler of {{ $labels.namespace }}/{{ $labels.rljob }} drift apart. Lower the learning rate."
      - alert: KubeRLRewardsFailing
        expr: |
          sum by (namespace, rljob, reward) (rate(kuberl_reward_calls_total{status!="ok"}[10m]))
          / sum by (namespace, rljob, reward) (rate(kuberl_reward_calls_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of gradings by {{ $labels.reward }} in {{ $labels.namespace }}/{{ $labels.rljob }} fail or time out."
      - alert: KubeRLTrainerStarved
        expr: |
          sum by (namespace, rljob) (rate(kuberl_step_phase_seconds_total{phase=~"generation|environment|reward"}[15m]))
          / sum by (namespace, rljob) (rate(kuberl_step_phase_seconds_total[15m])) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The trainer of {{ $labels.namespace }}/{{ $labels.rljob }} waits over 80% of the time. See `kuberl status`."
      - alert: KubeRLReplicaLagging
        expr: |
          max by (namespace, rljob) (kuberl_broadcast_version)
          - on (namespace, rljob) group_right min by (namespace, rljob, replica) (kuberl_rollout_version) >= 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} of {{ $labels.namespace }}/{{ $labels.rljob }} is not loading new weights."
