# The speaker that the package carries. make_speaker.py supplies its data.
extends: sample
name: bundled-speaker

vlm:
  name: HuggingFaceTB/SmolVLM-500M-Instruct
  rank: 12                  # 13 MB in 16 bits
  max_photos: null
  emotion_dropout: 0.0      # only the grounded speaker is kept
  training: {epochs: 1, batch_size: 2, learning_rate: 8e-4}

# At the paper's 0.3 the beam is nearly greedy, and commits to openings that it cannot finish well.
decoding:
  backbones:
    vlm: {temperature: 1.0}
