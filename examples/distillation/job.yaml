# SmolLM2-360M teaches SmolLM2-135M the quickstart's sums. It needs no GPU.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: distillation
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  tasks:
    # It has no reward: the model learns from the teacher's log-probabilities alone.
    - name: sums
      data: {python: "sums.py:rows", args: {held_out: false}}
      prefill: The answer is
      teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
  evaluation:
    temperature: 1
    samples: 4
    tasks:
      - name: held-out
        data: {python: "sums.py:rows", args: {held_out: true}}
        prefill: The answer is
        teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
        rewards: [{python: "sums.py:correct"}]
  algorithm: {name: distill, groupSize: 8, groupsPerStep: 6, maxStaleness: 0}
  sampling: {maxNewTokens: 8}
  training: {steps: 30, learningRate: 1e-5, schedule: linear}
