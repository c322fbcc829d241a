# Teaches a 256M vision-language model to count the circles in a picture. It needs no GPU.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: counting
spec:
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    # One tile of 256 pixels, in 16 tokens. By default a picture is 17 tiles of 512, in over 1,000 tokens.
    processorArgs:
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
  tasks:
    - name: circles
      data: {python: "circles.py:rows", args: {count: 400}}
      rewards: [{python: "circles.py:correct"}]
  evaluation:
    temperature: 0
    tasks:
      - name: held-out
        data: {python: "circles.py:rows", args: {count: 100}}
        rewards: [{python: "circles.py:correct"}]
      - name: shuffled
        data: {python: "circles.py:rows", args: {count: 100, shuffled: true}}
        rewards: [{python: "circles.py:correct"}]
  algorithm: {groupSize: 8, groupsPerStep: 4, maxStaleness: 0}
  sampling: {maxNewTokens: 6}
  training: {steps: 80, learningRate: 1e-5}
