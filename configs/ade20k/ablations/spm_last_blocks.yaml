extends: ade20k/spnet50
model:
  placement: last_blocks
eval:
  scales: [1.0]
  flip: false
