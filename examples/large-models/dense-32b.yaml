# A dense model of 32B with replies of up to 30,000 tokens, on 50 GPUs of 80 GB.
# IT HAS NOT BEEN RUN. The layout and the memory are estimates.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: dense-32b
spec:
  model: {name: Qwen/Qwen2.5-32B-Instruct}
  tasks:
    - name: gsm8k  # Cobbe et al., 2021; MIT licence
      data: {hub: openai/gsm8k, subset: main, promptField: question}
      systemPrompt: Solve the problem step by step, and put the final number in \boxed{}.
      rewards: [{builtin: math}]
  algorithm: {groupSize: 8, groupsPerStep: 128, maxStaleness: 1}
  sampling: {maxNewTokens: 30000}
  training: {steps: 300, learningRate: 1e-6}
  checkpoint: {everySteps: 20, keep: 2}
  storage: {size: 2Ti}
  trainer:
    replicas: 2
    gpus: 8
    parallelism: {context: 4}
    resources:
      requests: {memory: 256Gi}
      limits: {rdma/ib: 1}  # as your cluster's device plugin names it
  broadcast: {replicas: 2, gpus: 1, resources: {requests: {memory: 48Gi}, limits: {rdma/ib: 1}}}
  rollout: {replicas: 8, gpus: 4, resources: {requests: {memory: 96Gi}, limits: {rdma/ib: 1}}}
