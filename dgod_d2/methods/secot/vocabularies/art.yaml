# Paintings, drawings and prints. A chain draws one entry of each list; see projects/secot/README.md.
source: [photo, realistic, natural]
source_sentence: a realistic photo of people and everyday things, in natural colours
phrase: "{period} {medium} of {subject}"
sentence: "{period} {medium} of {subject}, in {colour} colours, with {detail}"
template: "a rendition of {sentence}"
words:
  medium: [oil painting, watercolour, pencil sketch, ink drawing, comic, clip art, fresco, woodblock print, pastel]
  period: [an old, a renaissance, a baroque, an impressionist, an expressionist, a modern]
  colour: [muted, faded, vivid, warm, dark, pale, earthy]
  subject: [people, a person, animals, a street scene, a room]
  detail:
    - visible brush strokes
    - bold outlines
    - flat areas of colour
    - a canvas texture
    - yellowed paper
    - deep shadows
    - soft washes
