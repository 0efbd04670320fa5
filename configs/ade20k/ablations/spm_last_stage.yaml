extends: ade20k/spnet50
model:
  placement: last_stage
eval:
  scales: [1.0]
  flip: false
