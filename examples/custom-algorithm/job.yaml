# The quickstart's task, with an advantage and a loss of its own. It needs no GPU.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: custom-algorithm
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  tasks:
    - name: sums
      data: {python: "../quickstart/sums.py:rows", args: {held_out: false}}
      prefill: The answer is
      rewards: [{python: "../quickstart/sums.py:correct"}]
  algorithm:
    groupsPerStep: 4
    miniBatches: 2
    advantage: {python: "algorithm.py:by_rank"}
    loss: {python: "algorithm.py:soft_gate", args: {sharpness: 1.0}}
  sampling: {maxNewTokens: 8}
  training: {steps: 20, learningRate: 2e-6}
