extends: pascal_context/spnet50
model:
  name: spnet101
  pretrained: timm/resnet101s.gluon_in1k
