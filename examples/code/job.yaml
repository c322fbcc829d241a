# MBPP (Austin et al., 2021; CC BY 4.0), graded by its own tests, for four GPUs. It has not been run on GPUs.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: code
spec:
  model:
    name: Qwen/Qwen2.5-Coder-1.5B-Instruct
  tasks:
    - name: mbpp
      data: {python: "mbpp.py:rows"}
      systemPrompt: Answer with one block of Python.
      rewards: [{builtin: code}]
  training: {steps: 100, learningRate: 2e-6}
  trainer: {gpus: 2}
  rollout: {replicas: 2, gpus: 1}
