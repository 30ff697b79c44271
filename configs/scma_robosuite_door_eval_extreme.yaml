# Pass --model.pretrained RUN_DIR, a run of dreamer_robosuite_door.
include: large
module: SCMA
env_steps: 500_000
data:
  task: robosuite_door
  distractors: [eval_extreme]
only_for:
  SCMA:
    model: {form: mask_bias}
evaluation:
  every: 100_000
  episodes: 100  # Ten in each of the ten scenes.
