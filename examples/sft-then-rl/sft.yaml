# First teaches the form of an answer: a row without `messages` is its prompt, and its label as the reply.
#   kuberl run examples/sft-then-rl/sft.yaml && kuberl run examples/sft-then-rl/rl.yaml
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: sums-sft
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  tasks:
    - name: sums
      data: {python: "../quickstart/sums.py:rows", args: {held_out: false}, limit: 64}
  algorithm: {name: sft, groupsPerStep: 8}
  training: {epochs: 1, learningRate: 2e-5}
