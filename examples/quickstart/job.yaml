# Teaches a 135M model to answer a sum with the number and nothing more. It needs no GPU.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: quickstart
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  tasks:
    - name: sums
      data: {python: "sums.py:rows", args: {held_out: false}}
      # Without this opening the model is right too seldom to learn from.
      prefill: The answer is
      rewards: [{python: "sums.py:correct"}]
  evaluation:
    temperature: 1
    samples: 2
    tasks:
      - name: held-out
        data: {python: "sums.py:rows", args: {held_out: true}}
        prefill: The answer is
        rewards: [{python: "sums.py:correct"}]
  algorithm: {groupSize: 8, groupsPerStep: 4, maxStaleness: 0}
  sampling: {maxNewTokens: 8}
  training: {steps: 30, learningRate: 3e-6}
