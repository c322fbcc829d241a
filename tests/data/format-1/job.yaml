apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: test
spec:
  model:
    name: ./model
  tasks:
  - name: letters
    data:
      path: train.jsonl
    rewards:
    - python: rewards.py:letters
      timeoutSeconds: 600
  algorithm:
    groupSize: 4
    groupsPerStep: 2
    maxStaleness: 0
  sampling:
    temperature: 0.7
    maxNewTokens: 8
  training:
    steps: 3
    learningRate: 0.001
  evaluation:
    tasks:
    - name: letters
      data:
        path: train.jsonl
      rewards:
      - python: rewards.py:letters
        timeoutSeconds: 600
  checkpoint:
    everySteps: 2
  trainer:
    processes: 2
