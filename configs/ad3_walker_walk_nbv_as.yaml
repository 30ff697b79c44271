module: AD3
data:
  task: walker_walk
  action_repeat: 4
  distractors: [natural_video, shifted_agent]  # Pass --data.videos DIR. Without it this becomes procedural_clutter.
only_for:
  AD3: &iag
    model: {iag: {size: 8}}
  IAG: *iag
