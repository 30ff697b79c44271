module: AD3
data:
  task: finger_spin
  action_repeat: 2
  distractors: [natural_video]  # Pass --data.videos DIR. Without it this becomes procedural_clutter.
only_for:
  AD3: &iag
    model: {iag: {size: 10}}
  IAG: *iag
