# Pass --model.pretrained RUN_DIR, a run of dreamer_ball_in_cup_catch.
module: SCMA
data:
  task: ball_in_cup_catch
  action_repeat: 4
  distractors: [video_hard]
