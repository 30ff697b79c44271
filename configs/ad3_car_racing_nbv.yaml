# Needs the car-racing extra.
include: large
module: AD3
data:
  task: car_racing
  distractors: [natural_video]  # Pass --data.videos DIR. Without it this becomes procedural_clutter.
only_for:
  AD3: &iag
    model: {iag: {size: 10}}
  IAG: *iag
