# Each alert is quiet, then fires, and then clears. It never fires for a job or replica named `good`.
rule_files: [../../charts/kuberl/files/alerts.yaml]
tests:
  - name: KubeRLOperatorAway
    interval: 1m
    input_series:
      - series: 'kuberl_operator_leader{instance="lost"}'
        values: 1x10 stale
      - series: 'kuberl_operator_leader{instance="standing-by"}'
        values: 0x20 1x20
    promql_expr_test:
      - {expr: &KubeRLOperatorAway 'sum(ALERTS{alertname="KubeRLOperatorAway", alertstate="firing"})', eval_time: 13m}
      - {expr: *KubeRLOperatorAway, eval_time: 18m, exp_samples: [{labels: '{}', value: 1}]}
      - {expr: *KubeRLOperatorAway, eval_time: 25m}
  - name: KubeRLJobStalled
    interval: 1m
    input_series:
      - series: 'kuberl_operator_job_step{job_namespace="ml", rljob="bad"}'
        values: 0+1x10 10x49 11+1x20
      - series: 'kuberl_operator_job_phase{job_namespace="ml", rljob="bad", phase="Running"}'
        values: 1x80
      - series: 'kuberl_operator_job_step{job_namespace="ml", rljob="good"}'
        values: 5x80
      - series: 'kuberl_operator_job_phase{job_namespace="ml", rljob="good", phase="Complete"}'
        values: 1x80
    promql_expr_test:
      - expr: &KubeRLJobStalled 'sum by (namespace, rljob) (ALERTS{alertname="KubeRLJobStalled", alertstate="firing"})'
        eval_time: 40m
      - {expr: *KubeRLJobStalled, eval_time: 50m, exp_samples: [{labels: '{namespace="ml", rljob="bad"}', value: 1}]}
      - {expr: *KubeRLJobStalled, eval_time: 65m}
  - name: KubeRLEntropyCollapsed
    interval: 1m
    input_series:
      - series: 'kuberl_entropy_nats{namespace="ml", rljob="bad"}'
        values: 0.8x10 0.01x29 0.4x20
      - series: 'kuberl_entropy_nats{namespace="ml", rljob="good"}'
        values: 0.02x60
    promql_expr_test:
      - expr: &KubeRLEntropyCollapsed 'sum by (namespace, rljob) (ALERTS{alertname="KubeRLEntropyCollapsed", alertstate="firing"})'
        eval_time: 20m
      - {expr: *KubeRLEntropyCollapsed, eval_time: 30m, exp_samples: [{labels: '{namespace="ml", rljob="bad"}', value: 1}]}
      - {expr: *KubeRLEntropyCollapsed, eval_time: 45m}
  - name: KubeRLLogprobGapGrowing
    interval: 1m
    input_series:
      - series: 'kuberl_logprob_gap_nats{namespace="ml", rljob="bad"}'
        values: 0.01x30 0.2x29 0.01x30
      - series: 'kuberl_logprob_gap_nats{namespace="ml", rljob="good"}'
        values: 0.06x90
    promql_expr_test:
      - expr: &KubeRLLogprobGapGrowing 'sum by (namespace, rljob) (ALERTS{alertname="KubeRLLogprobGapGrowing", alertstate="firing"})'
        eval_time: 35m
      - {expr: *KubeRLLogprobGapGrowing, eval_time: 55m, exp_samples: [{labels: '{namespace="ml", rljob="bad"}', value: 1}]}
      - {expr: *KubeRLLogprobGapGrowing, eval_time: 80m}
  - name: KubeRLRewardsFailing
    interval: 1m
    input_series:
      - series: 'kuberl_reward_calls_total{namespace="ml", rljob="bad", reward="judge", status="ok"}'
        values: 0+100x60
      - series: 'kuberl_reward_calls_total{namespace="ml", rljob="bad", reward="judge", status="error"}'
        values: 0x10 50+50x19 1000x30
      - series: 'kuberl_reward_calls_total{namespace="ml", rljob="good", reward="math", status="ok"}'
        values: 0+100x60
      - series: 'kuberl_reward_calls_total{namespace="ml", rljob="good", reward="math", status="timeout"}'
        values: 0+1x60
    promql_expr_test:
      - expr: &KubeRLRewardsFailing 'sum by (namespace, rljob, reward) (ALERTS{alertname="KubeRLRewardsFailing", alertstate="firing"})'
        eval_time: 12m
      - {expr: *KubeRLRewardsFailing, eval_time: 25m, exp_samples: [{labels: '{namespace="ml", rljob="bad", reward="judge"}', value: 1}]}
      - {expr: *KubeRLRewardsFailing, eval_time: 50m}
  - name: KubeRLTrainerStarved
    interval: 1m
    input_series:
      - series: 'kuberl_step_phase_seconds_total{namespace="ml", rljob="bad", phase="generation"}'
        values: 0+57x40 2280x30
      - series: 'kuberl_step_phase_seconds_total{namespace="ml", rljob="bad", phase="training"}'
        values: 0+3x40 180+60x29
      - series: 'kuberl_step_phase_seconds_total{namespace="ml", rljob="good", phase="generation"}'
        values: 0+30x70
      - series: 'kuberl_step_phase_seconds_total{namespace="ml", rljob="good", phase="training"}'
        values: 0+30x70
    promql_expr_test:
      - expr: &KubeRLTrainerStarved 'sum by (namespace, rljob) (ALERTS{alertname="KubeRLTrainerStarved", alertstate="firing"})'
        eval_time: 10m
      - {expr: *KubeRLTrainerStarved, eval_time: 30m, exp_samples: [{labels: '{namespace="ml", rljob="bad"}', value: 1}]}
      - {expr: *KubeRLTrainerStarved, eval_time: 55m}
  - name: KubeRLReplicaLagging
    interval: 1m
    input_series:
      - series: 'kuberl_broadcast_version{namespace="ml", rljob="bad"}'
        values: 1+1x40
      - series: 'kuberl_rollout_version{namespace="ml", rljob="bad", replica="stuck"}'
        values: 1+1x10 11x14 27+1x14
      - series: 'kuberl_rollout_version{namespace="ml", rljob="bad", replica="good"}'
        values: 0+1x40
    promql_expr_test:
      - expr: &KubeRLReplicaLagging 'sum by (namespace, rljob, replica) (ALERTS{alertname="KubeRLReplicaLagging", alertstate="firing"})'
        eval_time: 14m
      - {expr: *KubeRLReplicaLagging, eval_time: 22m, exp_samples: [{labels: '{namespace="ml", rljob="bad", replica="stuck"}', value: 1}]}
      - {expr: *KubeRLReplicaLagging, eval_time: 30m}
