extends: camvid/spnet18_refiner
model:
  refiner:
    video: true
