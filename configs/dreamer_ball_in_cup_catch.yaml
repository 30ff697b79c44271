module: Dreamer
data:
  task: ball_in_cup_catch
  action_repeat: 4
