extends: custom/spnet18
model:
  name: spnet50
  stem: plain
  pretrained: timm/resnet50.tv_in1k
train:
  steps: 20000
  crop_size: 481
  learning_rate: 1e-4
  checkpoint_every: 1000
  eval_every: 2000
