extends: ade20k/spnet50
data:
  name: cityscapes
train:
  epochs: 180
  batch_size: 8
  crop_size: 768
eval:
  base_size: 2048
  window: 768
