# A small model learns to call a tool. Only a right answer is rewarded, and never the call. It needs no GPU.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: calculator
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  tasks:
    - name: products
      data: {python: "calculator.py:rows", args: {count: 200, held_out: false}}
      tools: &tools [{python: "calculator.py:multiply"}]
      rewards: &rewards [{python: "calculator.py:right"}]
      maxTurns: 2
  evaluation:
    temperature: 1
    tasks:
      - name: held-out
        data: {python: "calculator.py:rows", args: {count: 64, held_out: true}}
        tools: *tools
        rewards: *rewards
        maxTurns: 2
  algorithm: {groupSize: 8, groupsPerStep: 2, maxStaleness: 0}
  sampling: {maxNewTokens: 44}
  training: {steps: 10, learningRate: 3e-6}
