# The Dreamer baseline of TIA and AD3, which has about as many parameters as TIA's two branches.
module: Dreamer
model: {vision: conv, cnn_depth: 45, deter_size: 283, stoch_size: 42}
