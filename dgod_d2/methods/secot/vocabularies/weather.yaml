# Driving in bad weather and bad light. A chain draws one entry of each list; see projects/secot/README.md.
source: [sunny, day, realistic]
source_sentence: driving down the road on a sunny day, a clear and bright photo
phrase: "{action} on a {weather} {time}"
sentence: "{action} on a {weather} {time}, a {style} photo, with {detail}"
template: "a hard-to-see photo of {sentence}"
words:
  weather: [foggy, misty, hazy, rainy, stormy, snowy, cloudless]
  time: [night, late night, evening, dusk, morning, day]
  style: [dim, low-contrast, washed-out, grainy, murky, blurry]
  action: [driving down the road, driving through a city, driving on a highway, waiting at a junction]
  detail:
    - cars and pedestrians on the road
    - poor visibility
    - traffic fading into the distance
    - a wet road
    - people crossing the street
    - vehicles that are hard to make out
    - headlights and tail lights
    - buses and trucks ahead
