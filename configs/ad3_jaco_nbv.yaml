include: large
module: AD3
data:
  task: jaco_reach_top_left
  distractors: [natural_video]  # Pass --data.videos DIR. Without it this becomes procedural_clutter.
  num_envs: 20
only_for:
  AD3: &iag
    model: {iag: {size: 10}}
  IAG: *iag
