# DAPO on Qwen2.5-32B with the paper's settings (Yu et al., 2025, arXiv:2503.14476), on 125 GPUs of 80 GB.
# docs/algorithms.md sets them beside the paper's, and says which come from its recipe for verl instead.
# IT HAS NOT BEEN RUN. The division of the GPUs and the memory settings are ours, and are estimates.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: dapo-32b
spec:
  model:
    name: Qwen/Qwen2.5-32B
  tasks:
    - name: dapo-math
      data:
        python: dapo.py:distinct
        args: {source: BytedTsinghua-SIA/DAPO-Math-17k}
        maxPromptTokens: 2048
        overlong: skip
      rewards: [{python: "dapo.py:correct"}]
  evaluation:
    everySteps: 5
    temperature: 1
    topP: 0.7
    samples: 32
    tasks:
      - name: aime-2024
        data: {python: "dapo.py:distinct", args: {source: BytedTsinghua-SIA/AIME-2024}}
        rewards: [{python: "dapo.py:correct"}]
  algorithm:
    name: dapo
    groupSize: 16
    groupsPerStep: 512
    miniBatches: 16
    maxStaleness: 0
    clipLow: 0.2
    clipHigh: 0.28
    # On correctness alone. The limit is the recipe's ten draws of three times a step's prompts.
    filterGroups: {metric: correct/right, maxAttempts: 30}
    overlongBuffer: {length: 4096, penalty: 1}
  sampling: {temperature: 1, maxNewTokens: 20480}
  training:
    steps: 340
    learningRate: 1e-6
    warmupSteps: 20
    weightDecay: 0.1
    maxTokensPerMicroBatch: 22528
    gradientCheckpointing: true
  checkpoint: {everySteps: 5, keep: 3}
  storage: {size: 3Ti}
  trainer: {replicas: 4, gpus: 8}
  broadcast: {gpus: 1, resources: {requests: {memory: 160Gi}}}
  rollout:
    replicas: 23
    gpus: 4
    resources: {requests: {memory: 96Gi}}
    engineArgs: {gpu_memory_utilization: 0.85, max_model_len: 22528}
