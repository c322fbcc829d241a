# Goes on from sft.yaml's newest checkpoint. Unlike the quickstart, it needs no prefill.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: sums-rl
spec:
  model:
    from: {run: sums-sft}
  tasks:
    - name: sums
      data: {python: "../quickstart/sums.py:rows", args: {held_out: false}}
      rewards: [{python: "../quickstart/sums.py:correct"}]
  evaluation:
    temperature: 1
    samples: 2
    tasks:
      - name: held-out
        data: {python: "../quickstart/sums.py:rows", args: {held_out: true}}
        rewards: [{python: "../quickstart/sums.py:correct"}]
  algorithm: {groupsPerStep: 4}
  sampling: {maxNewTokens: 8}
  training: {steps: 15, learningRate: 3e-6}
