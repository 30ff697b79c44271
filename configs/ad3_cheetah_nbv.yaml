module: AD3
data:
  task: cheetah_run
  distractors: [natural_video]  # Pass --data.videos DIR. Without it this becomes procedural_clutter.
model:
  iag:
    size: 12
