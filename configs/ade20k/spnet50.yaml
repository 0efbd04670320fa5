# The paper's recipe. The authors' released configs differ from it: see docs/papers.md.
model:
  name: spnet50
  pretrained: timm/resnet50s.gluon_in1k
  neutral_start: false
data:
  name: ade20k
train:
  epochs: 120
  batch_size: 16
  crop_size: 480
  learning_rate: 0.004
  eval_every: 25000
eval:
  scales: [0.5, 0.75, 1.0, 1.25, 1.5, 1.75]
  flip: true
  base_size: 512
  window: 480
