module: Dreamer
data:
  task: cheetah_run
  action_repeat: 4
