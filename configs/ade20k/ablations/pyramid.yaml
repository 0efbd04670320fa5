extends: ade20k/spnet50
model:
  placement: none
  head: pyramid
eval:
  scales: [1.0]
  flip: false
