extends: camvid/dpn
model:
  refiner:
    video: true
