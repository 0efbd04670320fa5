extends: ade20k/spnet50
data:
  name: pascal_context
train:
  epochs: 100
  learning_rate: 0.001
