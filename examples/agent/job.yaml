# An agent on the official client (pip install openai), trained as it stands. It has not been run on GPUs.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: agent
spec:
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
  tasks:
    - name: stock
      data: {python: "agent.py:rows"}
      agent: {python: "agent.py:answer_question"}
      maxTurns: 4
      rewards: [{builtin: math}]
  sampling: {maxNewTokens: 256}
  training: {steps: 50, learningRate: 2e-6}
  code: {requirements: [openai]}
  trainer: {gpus: 1}
  rollout: {gpus: 1}
