apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: test
  labels: {}
  annotations: {}
spec:
  model:
    name: /home/user/project/model
    dtype: auto
    templateArgs: {}
    toolParser: auto
    trustRemoteCode: false
  tasks:
  - name: letters
    weight: 1.0
    data:
      path: /home/user/project/train.jsonl
      args: {}
      split: train
      promptField: prompt
      overlong: error
    rewards:
    - python: /home/user/project/rewards.py:letters
      weight: 1.0
      args: {}
      timeoutSeconds: 600.0
    tools: []
    maxTurns: 10
    timeoutSeconds: 600.0
  evaluation:
    tasks:
    - name: letters
      weight: 1.0
      data:
        path: /home/user/project/train.jsonl
        args: {}
        split: train
        promptField: prompt
        overlong: error
      rewards:
      - python: /home/user/project/rewards.py:letters
        weight: 1.0
        args: {}
        timeoutSeconds: 600.0
      tools: []
      maxTurns: 10
      timeoutSeconds: 600.0
    samples: 1
    temperature: 0.0
    topP: 1.0
  algorithm:
    name: grpo
    groupSize: 4
    groupsPerStep: 2
    maxStaleness: 0
    behaviorWeightCap: 2.0
  sampling:
    temperature: 0.7
    maxNewTokens: 8
    stop: []
  training:
    steps: 3
    learningRate: 0.001
    schedule: constant
    warmupSteps: 0
    weightDecay: 0.0
    maxGradNorm: 1.0
    maxTokensPerMicroBatch: 4096
    gradientCheckpointing: false
    maxFailedFraction: 0.1
    seed: 0
  checkpoint:
    everySteps: 2
    everyMinutes: 15.0
  coordinator:
    env: []
  trainer:
    env: []
    replicas: 1
    gpus: 0
    processes: 2
  broadcast:
    env: []
    gpus: 0
    transport: auto
  rollout:
    env: []
    replicas: 1
    gpus: 0
    engine: auto
    engineArgs: {}
  reward:
    env: []
    replicas: 1
  environment:
    env: []
    replicas: 1
    maxEpisodes: 1024
  env: []
  mounts: []
  code:
    include: []
    requirements: []
  storage:
    size: 100Gi
  suspend: false
  backoffLimit: 6
