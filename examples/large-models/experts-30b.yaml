# A mixture of experts of 30B, on 50 GPUs of 80 GB.
# IT HAS NOT BEEN RUN. The layout and the memory are estimates.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: experts-30b
spec:
  model: {name: Qwen/Qwen3-30B-A3B}
  tasks:
    - name: gsm8k  # Cobbe et al., 2021; MIT licence
      data: {hub: openai/gsm8k, subset: main, promptField: question}
      systemPrompt: Solve the problem step by step, and put the final number in \boxed{}.
      rewards: [{builtin: math}]
  algorithm: {groupSize: 8, groupsPerStep: 128, maxStaleness: 1, routerReplay: true}
  sampling: {maxNewTokens: 16000}
  training: {steps: 300, learningRate: 1e-6}
  checkpoint: {everySteps: 20, keep: 2}
  storage: {size: 2Ti}
  coordinator: {resources: {requests: {memory: 32Gi}}}  # a step's routes are up to 6 GB
  trainer:
    replicas: 2
    gpus: 8
    parallelism: {expert: 8}  # within each pod
    resources:
      requests: {memory: 256Gi}
      limits: {rdma/ib: 1}  # as your cluster's device plugin names it
  broadcast: {replicas: 2, gpus: 1, resources: {requests: {memory: 48Gi}, limits: {rdma/ib: 1}}}
  rollout: {replicas: 16, gpus: 2, staging: buckets, resources: {requests: {memory: 16Gi}, limits: {rdma/ib: 1}}}
