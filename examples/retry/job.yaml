# An environment of several turns: the model may try a sum three times, and each retry is worth less. It needs no GPU.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: retry
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  tasks:
    - name: sums
      data: {python: "retry.py:rows", args: {held_out: false}}
      prefill: The answer is
      environment: &environment {python: "retry.py:Retry", args: {discount: 0.7}}
      maxTurns: 3
  evaluation:
    temperature: 1
    samples: 2
    tasks:
      - name: held-out
        data: {python: "retry.py:rows", args: {held_out: true}}
        prefill: The answer is
        environment: *environment
        maxTurns: 3
  algorithm: {groupSize: 8, groupsPerStep: 4, maxStaleness: 0}
  sampling: {maxNewTokens: 8}
  training: {steps: 30, learningRate: 3e-6}
