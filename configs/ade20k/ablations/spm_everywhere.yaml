extends: ade20k/spnet50
model:
  placement: everywhere
eval:
  scales: [1.0]
  flip: false
