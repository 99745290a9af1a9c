"""The vocabulary of the built-in families. The sentences and their labels are model-written.

An attribute is a tuple of a base term followed by phrases that imply it. The two attributes in a
row are mutually exclusive. Any change to these tables changes the challenge that a salt produces.
"""

NAMES = (
    "Amara", "Ben", "Carlos", "Dina", "Elena", "Farid", "Grace", "Hugo", "Ingrid", "Jamal", "Keiko",
    "Leo", "Maya", "Nina", "Omar", "Priya", "Rosa", "Samir", "Tomas", "Vikram", "Wendy", "Yusuf",
)  # fmt: skip

# Each row has nouns, followed by two opposite attributes that can describe them.
QUALITIES = (
    (("soup", "coffee", "bath water"), ("hot", "scalding", "boiling"), ("cold", "icy", "freezing")),
    (
        ("house", "parcel", "garden"),
        ("big", "enormous", "gigantic"),
        ("small", "tiny", "minuscule"),
    ),
    (
        ("kitchen", "carpet", "car"),
        ("clean", "spotless", "immaculate"),
        ("dirty", "filthy", "grimy"),
    ),
    (("towel", "coat", "soil"), ("wet", "soaked", "drenched"), ("dry", "free of moisture")),
    (
        ("hall", "street", "classroom"),
        ("noisy", "deafening", "very loud"),
        ("quiet", "silent", "hushed"),
    ),
    (
        ("exam", "puzzle", "climb"),
        ("easy", "effortless", "very simple"),
        ("difficult", "very tough", "a real struggle"),
    ),
    (
        ("hotel", "ticket", "watch"),
        ("cheap", "a bargain", "low in price"),
        ("expensive", "costly", "overpriced"),
    ),
    (("meal", "cake", "stew"), ("tasty", "delicious"), ("unpleasant", "disgusting", "revolting")),
    (
        ("film", "lecture", "novel"),
        ("interesting", "fascinating", "gripping"),
        ("boring", "tedious", "dreary"),
    ),
    (
        ("painting", "village", "dress"),
        ("beautiful", "gorgeous", "stunning"),
        ("ugly", "hideous", "unsightly"),
    ),
    (("train", "ferry", "delivery"), ("fast", "speedy", "rapid"), ("slow", "sluggish")),
    (
        ("room", "cellar", "corridor"),
        ("bright", "flooded with light"),
        ("dark", "pitch black", "unlit"),
    ),
    (
        ("bridge", "voyage", "procedure"),
        ("safe", "free of risk"),
        ("dangerous", "hazardous", "perilous"),
    ),
    (("machine", "tower", "map"), ("old", "ancient", "antique"), ("new", "just made")),
    (
        ("station", "beach", "market"),
        ("crowded", "packed", "full of people"),
        ("empty", "deserted"),
    ),
    (("mattress", "pillow", "bread"), ("soft", "squishy", "fluffy"), ("hard", "solid as a rock")),
    (
        ("speech", "meeting", "journey"),
        ("short", "brief", "over in moments"),
        ("long", "lengthy", "interminable"),
    ),
    (
        ("total", "forecast", "diagnosis"),
        ("right", "correct", "accurate"),
        ("wrong", "mistaken", "erroneous"),
    ),
    (
        ("banknote", "signature", "diamond"),
        ("real", "genuine", "authentic"),
        ("fake", "counterfeit", "a forgery"),
    ),
    (
        ("experiment", "launch", "campaign"),
        ("a success", "a triumph"),
        ("a failure", "a fiasco", "a flop"),
    ),
    (("trade", "contract", "sale"), ("legal", "lawful"), ("illegal", "against the law", "a crime")),
    (
        ("letter", "explanation", "manual"),
        ("clear", "easy to follow", "lucid"),
        ("confusing", "baffling", "bewildering"),
    ),
)

# Each row has two opposite states of a person, each with predicates that imply it.
SITUATIONS = (
    (
        ("asleep", "was snoring in bed", "was having a nap"),
        ("awake", "was chatting over breakfast"),
    ),
    (("indoors", "was cooking in the kitchen"), ("outdoors", "was hiking up a mountain")),
    (("alone", "had no company at all"), ("with others", "was dining with six friends")),
    (("married", "had a spouse"), ("single", "had never had a partner")),
    (("employed", "had a steady job at a bank"), ("out of work", "had been sacked and had no job")),
    (("a child", "was five years old"), ("an adult", "was fifty years old")),
    (("early", "came well ahead of time"), ("late", "came an hour after the agreed time")),
    (("seated", "was resting in an armchair"), ("standing", "was upright on both feet")),
    (("the winner", "came first in the race"), ("the loser", "came last in the race")),
    (("at home", "stayed in the house all day"), ("away", "was travelling abroad")),
    (("hungry", "was desperate for food"), ("full", "could not eat another bite")),
    (("honest", "always told the truth"), ("a liar", "kept making up false stories")),
    (("guilty", "had committed the crime"), ("innocent", "had nothing to do with the crime")),
    (("present", "attended the meeting"), ("absent", "skipped the meeting")),
    (("silent", "did not make a sound"), ("talking", "was telling a story aloud")),
    (("in favour", "voted for the plan"), ("opposed", "voted against the plan")),
    (("injured", "had a broken leg"), ("unhurt", "escaped without a scratch")),
    (("busy", "had a mountain of work to do"), ("idle", "had nothing at all to do")),
    (("moving", "was running down the road"), ("motionless", "stood frozen like a statue")),
    (("sober", "had not touched any alcohol"), ("drunk", "was reeling from too much wine")),
)

# Each row has two opposite attributes of a person.
TRAITS = (
    (("happy", "delighted", "overjoyed"), ("sad", "miserable", "heartbroken")),
    (("angry", "furious", "enraged"), ("calm", "serene", "relaxed")),
    (("rich", "wealthy", "a millionaire"), ("poor", "penniless", "broke")),
    (("tired", "exhausted", "worn out"), ("energetic", "lively", "full of vigour")),
    (("polite", "courteous", "well mannered"), ("rude", "insolent", "insulting")),
    (("brave", "fearless", "courageous"), ("afraid", "terrified", "frightened")),
    (("ill", "sick", "unwell"), ("healthy", "perfectly well")),
    (("generous", "charitable", "open-handed"), ("stingy", "miserly", "tight-fisted")),
    (("clever", "brilliant", "intelligent"), ("stupid", "dim-witted", "foolish")),
    (("strong", "powerful", "mighty"), ("weak", "feeble", "frail")),
    (("kind", "gentle", "caring"), ("cruel", "vicious", "brutal")),
    (("careful", "cautious", "meticulous"), ("careless", "reckless", "sloppy")),
    (("famous", "a celebrity", "renowned"), ("unknown", "obscure")),
    (("lazy", "idle", "work-shy"), ("hard-working", "diligent", "industrious")),
    (("humble", "modest", "unassuming"), ("arrogant", "conceited", "boastful")),
    (("sure", "certain", "convinced"), ("doubtful", "sceptical", "uncertain")),
)

# Disjoint categories, each with its members.
CATEGORIES = {
    "a bird": ("a sparrow", "an eagle", "a pigeon", "an owl", "a parrot"),
    "a fish": ("a salmon", "a trout", "a herring", "a cod", "a sardine"),
    "an insect": ("a beetle", "an ant", "a wasp", "a moth", "a grasshopper"),
    "a dog": ("a poodle", "a spaniel", "a terrier", "a beagle", "a labrador"),
    "a tree": ("an oak", "a birch", "a willow", "a maple", "an elm"),
    "a flower": ("a tulip", "a rose", "a daisy", "a daffodil", "an orchid"),
    "a fruit": ("a banana", "a peach", "a mango", "a pear", "an apple"),
    "a tool": ("a hammer", "a screwdriver", "a chisel", "a wrench", "a drill"),
    "a vehicle": ("a truck", "a bus", "a van", "a tractor", "a taxi"),
    "a musical instrument": ("a violin", "a trumpet", "a flute", "a guitar", "a cello"),
    "a piece of furniture": ("a sofa", "a wardrobe", "a desk", "an armchair", "a table"),
    "a piece of clothing": ("a shirt", "a jacket", "a skirt", "a sweater", "a coat"),
    "a building": ("a cathedral", "a cottage", "a skyscraper", "a barn", "a palace"),
    "a piece of jewellery": ("a necklace", "a bracelet", "an earring", "a brooch"),
}
PICTURE_TEMPLATES = ("in {}'s photo", "in {}'s drawing", "in {}'s painting", "on {}'s poster")

# Each row has a verb, its past tense and its object.
TASKS = (
    ("lock", "locked", "the door"),
    ("pay", "paid", "the bill"),
    ("feed", "fed", "the cat"),
    ("post", "posted", "the letter"),
    ("water", "watered", "the plants"),
    ("sign", "signed", "the form"),
    ("book", "booked", "the flight"),
    ("close", "closed", "the window"),
    ("charge", "charged", "the phone"),
    ("return", "returned", "the book"),
    ("wash", "washed", "the dishes"),
    ("call", "called", "the doctor"),
    ("buy", "bought", "the tickets"),
    ("bring", "brought", "the map"),
    ("renew", "renewed", "the passport"),
    ("empty", "emptied", "the bin"),
    ("send", "sent", "the invoice"),
    ("fix", "fixed", "the tap"),
)

# Half of each tuple is negated, so "not" in a premise does not predict the outcome.
SUCCESS_PHRASES = ("managed to", "remembered to", "did not forget to", "did not fail to")
FAILURE_PHRASES = ("failed to", "forgot to", "did not remember to", "did not manage to")

# Each row has a plural noun and a predicate.
GROUPS = (
    ("guests", "stayed for dinner"),
    ("students", "passed the test"),
    ("shops", "opened on Sunday"),
    ("passengers", "had a ticket"),
    ("eggs", "broke on the way"),
    ("players", "scored a goal"),
    ("voters", "backed the mayor"),
    ("seeds", "sprouted"),
    ("neighbours", "complained"),
    ("farms", "lost their crop"),
    ("workers", "joined the strike"),
    ("letters", "got a reply"),
    ("witnesses", "saw the driver"),
    ("runners", "finished the race"),
    ("patients", "recovered"),
    ("rooms", "had a balcony"),
)
MAJORITY_QUANTIFIERS = (
    "nine tenths",
    "nearly all",
    "the great majority",
    "ninety percent",
    "the bulk",
)
MINORITY_QUANTIFIERS = (
    "a tiny fraction",
    "hardly any",
    "a small minority",
    "just two percent",
    "scarcely any",
)
