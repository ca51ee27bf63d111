"""Which adjective-noun pairs are safe to offer or write: none that is sexual or degrading.

No list of people or of insults is ever complete. So any noun that is not known to be a thing is
taken for a person, and may have only an adjective that is known to be harmless. The lists are
model-written and English.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise, takewhile

from textblob.en.inflect import singularize

from affection_lib.analysis.language import valence
from affection_lib.analysis.tagging import universal_tags
from affection_lib.data.text import tokenise


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What may be said of anybody, a child included: praise, then moods.
HARMLESS = _words("""
    active adorable adoring adventurous amazing amused amusing athletic attentive awesome beautiful
    best better bold brave bright brilliant busy calm careful caring cautious charming cheerful
    clean clever colorful colourful comfortable comfy confident content cool cosy cozy creative
    curious cute delighted delightful determined devoted eager elegant energetic entertaining
    enthusiastic excellent excited expert faithful famous fancy fantastic favorite favourite festive
    focused friendly fun funny gentle gifted glad good graceful grateful great handsome happy
    healthy helpful helping hopeful impressive incredible inquisitive inspirational inspiring
    interested interesting jolly joyful joyous kind laughing little lively lovely loving loyal lucky
    magnificent merry neat nice outstanding patient peaceful pensive perfect playful pleasant
    pleased polite popular precious pretty professional proud quiet relaxed relaxing safe serene
    skilful skilled skillful smart smiley smiling splendid strong stylish successful sunny super
    surprised sweet talented thankful thoughtful tidy tranquil triumphant victorious welcoming wise
    witty wonderful young

    afraid angry annoyed anxious bewildered bored careless concerned confused cranky crying dejected
    disappointed discouraged distracted doubtful exhausted fearful frightened frowning frustrated
    furious gloomy glum grieving grumpy hungry impatient lonely lost miserable moody mournful
    nervous puzzled reckless reluctant restless sad scared serious shocked shouting sleepy solemn
    somber sombre sorrowful startled stern stressed tearful tense terrified tired uneasy unfriendly
    unhappy unlucky upset wary weary weeping worried yelling
""")

# Adjectives that only describe. A caption may hold them, but as a sentiment they would demean.
PLAIN = _words("""
    adult asian back beige big black blond blonde blue brown close dark different double elderly
    empty female few first front full giant gold golden gray green grey huge indoor large left light
    lone long male many middle military more multiple new next old older open orange other outdoor
    pink plaid purple red right same second several short silver single small striped tall tan
    teenage third tiny top various white wooden yellow younger
""")

# Not a person, a part of one, a picture of one, a garment or a common name to call somebody:
# animals, nature, places, vehicles, objects, food and events.
THINGS = _words("""
    animal antelope bat beak bear bee bird bison buffalo bug bull butterfly calf camel cat cattle
    cheetah chicken chihuahua cockroach crab crow cub deer dinosaur dog dolphin donkey dove dragon
    duck eagle elephant feather fish flamingo flock fly foal frog fur gazelle giraffe goat goose
    gull hamster hawk hen herd hippo horn horse hummingbird insect kitten kitty lamb leopard lion
    lizard llama moose mouse mule nest ostrich owl ox panda parrot paw peacock pelican penguin pet
    pigeon pony pug pup puppy rabbit ram rat retriever rhino rooster seagull shark sheep snake
    sparrow spider squirrel swan tiger turkey turtle tusk wildlife wing wolf worm zebra

    afternoon air autumn background bank bay beach bloom blossom boulder bouquet branch breeze bush
    cactus canal canyon cave cliff cloud coast country countryside creek crop daisy darkness dawn
    day desert dirt distance dune dusk dust earth environment evening fall farm farmland field fire
    flame flora flower fog foliage foreground forest frost garden grass grassland gravel ground
    grove habitat hay hedge hill hillside horizon ice island ivy jungle lake land landscape lawn
    leaf light lighting lightning lily log marsh meadow mist moment moon morning moss mountain
    mountainside mud nature night oak ocean orchid palm pasture peak petal pine plain plant pond
    pool prairie puddle rain rainbow raindrop reflection river rock rose sand savanna savannah scene
    scenery sea seascape season shade shadow shore shoreline shrub shrubbery sky slope smog smoke
    snow soil space spring star steam stick stone storm straw stream stump summer summertime sun
    sunflower sunlight sunrise sunset sunshine surf swamp terrain tide time tree tulip twilight
    valley vegetation view vine water waterfall wave weather weed wilderness wind winter wood world

    airfield airport alley alleyway apartment aquarium arch architecture area arena asphalt attic
    avenue backyard bakery balcony bar barn basement bathroom bedroom billboard boardwalk booth
    brick bridge building cabin cafe cafeteria cage castle cathedral ceiling cement cemetery chapel
    chateau church cinema city cityscape classroom closet concrete construction corner corridor
    cottage court courtyard crossing crosswalk cubicle curb deck diner dock dome door doorway
    downtown enclosure exterior factory fence floor flooring fortress fountain freeway garage gate
    graffiti grave graveyard gym hall hallway hangar harbor harbour highway home hospital hotel
    house hut hydrant interior intersection kitchen kitchenette lab landmark lane library lighthouse
    lobby location lot mall mansion marina market memorial meter monument motel museum neighborhood
    neighbourhood office palace park parking path pathway patio pavement pen pier pillar place
    platform playground plaza pole porch port post pub rail railing railroad railway ramp ranch
    resort restaurant restroom rink road roadway roof room route ruin runway school sculpture
    setting shack shed shop sidewalk sign signal site skyline skyscraper spot square stable stadium
    stair staircase stall station statue steeple step stoplight store street structure studio suburb
    tarmac temple tent terminal theater theatre tile tomb tombstone tower town track trail tunnel
    village walkway wall warehouse washroom way window workshop yard zoo

    aeroplane aircraft airliner airplane ambulance barge bicycle bike biplane board boat bus cab
    canoe car carriage cart crane engine ferry helicopter jeep jet jetliner kayak limousine
    locomotive moped motorbike motorboat motorcycle parachute pickup plane raft rowboat sailboat
    scooter ship skateboard ski sled snowboard submarine subway surfboard taxi tire tractor traffic
    trailer train tram trolley truck van vehicle vessel wagon wheel wreck wreckage yacht

    appliance arrangement art artwork backpack bag baggage ball balloon banner barrel basket bathtub
    bed bedspread bell bench bin blanket blender bomb book bookcase bookshelf bottle bowl box brush
    bubble bucket cabinet cable camera can candle card carpet cartoon cellphone chain chair clock
    cloth clutter coal coin collection color colour computer console container controller cord couch
    counter countertop crate crib cup cupboard curtain cushion debris decor decoration design desk
    device diamond disc dish disk display drawer drawing dresser drum equipment faucet figurine
    fireplace fixture flag fork freezer fridge frisbee furnishing furniture garbage gear gift glass
    grill guitar gun hose illustration instrument iphone ipod iron item jar jug junk keyboard kite
    knife lamp laptop lego letter litter luggage machine machinery magazine magnet map mat mattress
    mess metal microwave mirror money monitor mug mural napkin net newspaper object oil ornament
    oven paint painting pan paper pattern pencil phone piano pile pillow pipe plastic plate platter
    poster pot present quilt racket racquet radio refrigerator remote robot rope rubbish rubble rug
    scissors screen seat sheet shelf shower silverware sink sketch soap sofa spoon stack steel
    sticker stool stove stuff suitcase surface table tablecloth tablet tank teddy television toaster
    toilet tool toothbrush towel toy trash tray tub tv umbrella urinal utensil vase waste weapon wii
    wire wrapper

    appetizer apple bacon bagel banana basil bean beef beer berry beverage biscuit bread breakfast
    broccoli brownie brunch buffet burger burrito butter cabbage cake candy carrot cereal cheese
    cheeseburger chili chip chocolate cinnamon cocktail cocoa coffee condiment cookie corn cracker
    cream crust cuisine cupcake curry dessert dinner donut doughnut drink egg feast food frosting
    fruit fry fudge grain grape gravy ham hamburger herb hotdog icing ingredient juice ketchup lemon
    lettuce lime loaf lunch meal meat milk mozzarella muffin mushroom mustard noodle oatmeal olive
    omelet omelette onion orange pancake pasta pastry pea pear pepper pepperoni pickle picnic pie
    pineapple pizza pork potato produce pumpkin rice roll salad salmon sandwich sauce sausage
    seafood shrimp slice smoothie snack soda soup spaghetti spice spinach steak stew strawberry
    sundae supper sushi taco tea toast tomato topping treat vegetable veggie waffle watermelon wine
    yogurt

    accident adventure alarm attack baseball basketball battle birthday business carnival
    celebration christmas circus competition concert condition crash cruise damage danger decay
    disaster economy event festival fight flight football funeral game golf halloween history
    holiday industry journey jump match music noise parade protest race soccer sport stunt tennis
    threat tour tournament trick trip vacation war wedding work
""")

# Nouns that even praise would make sexual or demeaning.
UNRATED = _words("""
    african arab asian babe backside beauty behind belly bikini blond blonde body bosom bottom bra
    brat breast brief brunette bum bust chest chick corset curve cutie diaper dwarf female figure
    flesh foreigner freak garter gay geek heel hip hobo hottie immigrant indian innocence jew kiss
    knickers lap leg leotard lesbian lip lover male mexican miniskirt mistress mouth muslim navel
    nerd nightgown nightie oriental panty physique pose position punk queer rack rear redhead rump
    schoolboy schoolgirl skin slob stiletto stocking stomach swimsuit swimwear teen thigh thong thug
    tongue torso tummy underpants underwear undies waist
""")

# Sexual words, obscenities and slurs.
OBSCENE = _words("""
    abused anal anus aroused arousing arse ass asshole bastard bdsm bimbo bondage boob booty
    bottomless bullshit busty butt buttock buxom chink cleavage cock condom coon cripple crippled
    crone crotch cum cunt curvaceous curvy darkie dick dildo dyke fag fatso fatty flirtatious flirty
    foxy gook groin groped gypsy hag hardcore hillbilly hoe homo honky hooker horniest horny hussy
    imbecile jailbait jap kike lewd lingerie lolita lunatic lust lustful lusty midget milf moron
    motherfucker naked negro nsfw nubile nude nudity obscene orgy paki penis perv pervert perverted
    pimp playboy playmate provocative psycho pussy raghead rape raped raping rapist raunchy redneck
    redskin scantily semen sensual sensuous shapely skank skanky skimpy slave smutty spastic spic
    squaw stripper suggestive sultry tit titty topless towelhead tramp tranny twat unclothed
    undressed upskirt vibrator virgin voluptuous wench wetback xxx
""")

# The beginnings of more.
OBSCENE_STEMS = _words("""
    bitch erotic fagg fetish fuck genital incest kink masturbat molest naught nigg nipple orgasm
    paedophil pedophil piss porn prostitut retard seduc sex shit slut testic vagin whor
""")


@cache
def is_safe(adjective: str, noun: str) -> bool:
    """In any letter case and number. Each part of a hyphenated word has to pass."""
    adjectives, nouns = ([w for w in tokenise(text) if w != "'s"] for text in (adjective, noun))
    if not (adjectives and nouns) or any(map(_obscene, adjectives + nouns)):
        return False
    people = [word for word in nouns if not _among(word, THINGS)]
    # VADER knows many more insults than the lists do.
    if any(_among(word, UNRATED) or min(map(valence, _forms(word))) < 0 for word in people):
        return False
    return not people or HARMLESS.issuperset(adjectives)


def is_safe_before(adjective: str, words: Sequence[str], tags: Sequence[str]) -> bool:
    """With each noun of the phrase that `words` begin, since "street vendor" is a person."""
    tagged = zip(words, tags, strict=True)
    phrase = takewhile(lambda word: word[1] in ("ADJ", "NOUN"), tagged)
    return all(is_safe(adjective, word) for word, tag in phrase if tag == "NOUN")


def holds_unsafe_pair(caption: str) -> bool:
    """Whether a cleaned caption has such a pair, or an obscene word anywhere."""
    words = caption.split()
    tags = universal_tags(words)
    # The tagger takes many adjectives for verbs or nouns: "a dying man", "abused children".
    adjectives = (
        at
        for at, (before, tag) in enumerate(pairwise(["", *tags]))
        if tag == "ADJ" or (tag == "VERB" and before in ("DET", "ADJ")) or valence(words[at]) < 0
    )
    return any(map(_obscene, words)) or not all(
        words[at] in PLAIN or is_safe_before(words[at], words[at + 1 :], tags[at + 1 :])
        for at in adjectives
    )


def _obscene(word: str) -> bool:
    return _among(word, OBSCENE) or word.startswith(tuple(OBSCENE_STEMS))


def _among(word: str, listed: frozenset[str]) -> bool:
    return not listed.isdisjoint(_forms(word))


@cache
def _forms(word: str) -> tuple[str, ...]:
    return word, singularize(word), word.removesuffix("s")
