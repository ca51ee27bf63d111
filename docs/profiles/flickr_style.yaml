# Flickr8k with FlickrStyle10K's rewrites. The "emotion" is the style: factual, humorous, romantic.
# Give data.annotations and data.images with --set.
extends: sample

revisions:
  sentence-transformers/all-MiniLM-L6-v2: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
data:
  min_word_count: 5

classifiers:
  lstm:
    training: {epochs: 2, batch_size: 128}
  bert:  # a small one: the LSTM is the judge here
    name: sentence-transformers/all-MiniLM-L6-v2
    trained_layers: 1
    training: {epochs: 1, batch_size: 128}
  image:
    encoder: {name: clip, trained_stages: 0, class_token: true}
    training: {epochs: 1}

listener:
  encoder: {name: clip, class_token: true}
  training: {epochs: 4}

sat:
  encoder: {class_token: true}
  hidden_size: 512
  embedding_size: 256
  input_dropout: 0.1
  dropout: 0.4
  training: {epochs: 5, batch_size: 16, learning_rate: 2e-3}

grit:  # on SAT's grid alone, so that the two decoders are compared
  grid: {name: clip}
  features: grid
  width: 256
  heads: 4
  feed_forward: 1024
  grid_layers: 0
  label_smoothing: 0.1
  training: {epochs: 7, batch_size: 16, learning_rate: 1e-3, weight_decay: 0.2}

self_critical:
  training: {epochs: 3, learning_rate: 1e-4, schedule: linear}

vlm:
  instruction: Describe this photo in one short sentence.
  max_photos: 300  # for two cores; with a GPU, set null
  training: {epochs: 1}

decoding:  # the beams are small to save time; the rest was chosen on validation
  beam: 10
  temperature: 0.7
  ban_repeats: false
  length_power: 0.5
  emotion_gain: 0.45
  emotion: factual
  backbones: {grit: {beam: 5, emotion_gain: 0.35}, vlm: {beam: 3, emotion_gain: 1.7}}

metrics:
  reference_emotions: [factual]

steering:
  emotions: [humorous, romantic]

senticap:
  dataset: null
