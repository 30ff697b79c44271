# Pass --model.pretrained RUN_DIR, a run of dreamer_robosuite_two_arm_peg_in_hole.
include: large
module: SCMA
env_steps: 500_000
data:
  task: robosuite_two_arm_peg_in_hole
  distractors: [eval_easy]
only_for:
  SCMA:
    model: {form: mask_bias}
evaluation:
  every: 100_000
  episodes: 100  # Ten in each of the ten scenes.
