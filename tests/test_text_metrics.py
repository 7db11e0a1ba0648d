import csv
import json
import math

import pytest
import sacrebleu
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_language import make_roberta

from reelqa.common.errors import ReelError
from reelqa.train.scoring import model_metrics, wordnet
from reelqa.train.scoring.text_metrics import text_scores, wups

# Of mixed lengths, in an order that sorting by length changes differently on the two sides.
PAIRS = [
    ("Anna is walking slowly to the old house.", "She runs."),
    ("A dog.", "The small dog sleeps on the sofa."),
    ("He drinks some tea.", "He drinks some tea."),
    ("", "Anna is sad."),
    ("She eats red apples.", "He sells old cars."),
    ("A dog.", "The small dog sleeps on the sofa."),
]
PREDICTIONS, REFERENCES = zip(*PAIRS, strict=True)


@pytest.fixture(scope="module")
def with_wordnet():
    try:
        wordnet.load_wordnet()
    except ReelError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def tiny_bleurt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bleurt")
    words = sorted({word for pair in PAIRS for word in " ".join(pair).lower().replace(".", " .").split()})
    vocab = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocab), num_labels=1, initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    return str(folder), vocab, model


def plain(predictions, references):
    return text_scores(predictions, references, models=False).summary()


def test_bleu_by_hand_and_the_right_way_round():
    short, long = "the cat sat on the", "The cat sat on the red mat"
    assert plain([short], [long])["bleu4"] == pytest.approx(100 * math.exp(1 - 7 / 5))  # brevity penalty alone
    assert plain([long], [short])["bleu1"] == pytest.approx(100 * 5 / 7)
    assert plain([long], [short])["bleu4"] == pytest.approx(100 * (5 / 7 * 4 / 6 * 3 / 5 * 2 / 4) ** 0.25)


def test_bleu_clips_counts_as_in_its_paper():
    assert plain(["the the the the the the the"], ["The cat is on the mat"])["bleu1"] == pytest.approx(100 * 2 / 7)


sentences = st.lists(st.sampled_from(["a", "A", "dog", "runs", "home."]), max_size=7).map(" ".join)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(sentences, sentences, st.booleans()), min_size=1, max_size=8))
def test_any_group_scores_as_sacrebleu_scores_it_alone(rows):
    scores = text_scores([row[0] for row in rows], [row[1] for row in rows], models=False)
    group = [index for index, row in enumerate(rows) if row[2]] or [0]
    predictions, references = [rows[i][0] for i in group], [rows[i][1] for i in group]
    assert scores.summary(group) == pytest.approx(plain(predictions, references))
    for n in (1, 4):
        expected = sacrebleu.BLEU(lowercase=True, max_ngram_order=n).corpus_score(predictions, [references]).score
        assert scores.summary(group)[f"bleu{n}"] == pytest.approx(expected)


def test_nothing_to_score():
    assert plain([], []) == {}
    assert text_scores(["a"], ["a"], models=False).summary([]) == {}
    assert set(plain([""], ["a dog"]).values()) == {0}


def test_meteor_gives_the_published_value(with_wordnet):
    prediction = "It is a guide to action which ensures that the military always obeys the commands of the party"
    reference = "It is a guide to action that ensures that the military will forever heed Party commands"
    assert plain([prediction], [reference])["meteor"] == pytest.approx(69.44, abs=0.005)


def test_meteor_by_hand_with_a_synonym_and_the_right_way_round(with_wordnet):
    penalty = 1 - 0.5 * (1 / 2) ** 3  # two matches in one chunk
    assert plain(["red auto"], ["red car stops here"])["meteor"] == pytest.approx(100 * penalty * 0.5 / 0.95)
    assert plain(["red car stops here"], ["red auto"])["meteor"] == pytest.approx(100 * penalty * 0.5 / 0.55)


DOG_CAT = 6 / 7  # Wu-Palmer similarity, as nltk's WordNet guide gives it


@pytest.mark.parametrize(
    ("prediction", "references", "kind", "at_0", "at_09"),
    [
        ("dog", ["cat"], "other", DOG_CAT, DOG_CAT / 10),
        ("the dogs", ["a cat"], "other", DOG_CAT, DOG_CAT / 10),
        ("dog", ["dog cat cat"], "other", DOG_CAT**2, DOG_CAT**2 / 100),  # the worse direction counts
        ("dog", ["cat", "dog"], "other", 1, 1),
        ("dog zzxq", ["dog"], "other", 1, 1),  # the benchmark passes over a word that resembles none
        ("He was playing", ["plays"], "why", 1, 1),
        ("", ["dog"], "why", 0, 0),
        ("dog", ["eat"], "why", 0, 0),  # from a noun, no root leads to a verb
        ("quickly", ["angry"], "how", 0, 0),
        ("eat", ["eat dog"], "why", 1, 1),  # so here the noun resembles none
        ("his", ["hi"], "DB", 1, 1),  # lemmatised before stop words go
        ("dolphine", ["dolphin"], "other", 1, 1),  # a word that WordNet lacks is stemmed
        ("two", ["three"], "count", 0, 0),
        ("no", ["yes"], "DB", 0, 0),
        ("no", ["yes", "no"], "yes/no", 1, 1),
    ],
)
def test_wups_by_hand(with_wordnet, prediction, references, kind, at_0, at_09):
    assert wups([prediction], [references], [kind], 0) == pytest.approx([at_0])
    assert wups([prediction], [references], [kind], 0.9) == pytest.approx([at_09])


def test_wups_joins_verbs_by_a_root(with_wordnet):
    eat, think = (wordnet.load_wordnet().synsets(word)[0] for word in ("eat", "believe"))
    assert not eat.common_hypernyms(think)
    steps = eat.min_depth() + 1 + think.min_depth() + 1
    assert wups(["eat"], [["believe"]], ["why"], 0) == pytest.approx([2 / (steps + 2)])


def test_wups_gives_the_figures_that_next_oe_publishes_for_hga(with_wordnet, real_data):
    folder = real_data / "annotations/nextqa"
    predictions = json.loads((folder / "hga-val-predictions.json").read_text())
    rows = list(csv.DictReader((folder / "val.csv").read_text("utf-8").splitlines()))
    said = [predictions[row["video"]][row["qid"]] for row in rows]
    scores = wups(said, [[row["answer"]] for row in rows], [row["type"] for row in rows], 0)
    for group, published in {"": 21.48, "C": 14.76, "T": 14.90, "D": 46.60}.items():
        chosen = [score for score, row in zip(scores, rows, strict=True) if row["type"].startswith(group)]
        assert 100 * sum(chosen) / len(chosen) == pytest.approx(published, abs=0.25)


def test_without_wordnet_bleu_still_comes(monkeypatch):
    def refuse(*args, **kwargs):
        raise ValueError("no network")

    monkeypatch.setattr(wordnet, "_find", lambda: None)
    monkeypatch.setattr(wordnet.nltk, "download", refuse)
    for module in ("text_metrics", "wups"):
        monkeypatch.setattr(f"reelqa.train.scoring.{module}.load_wordnet", wordnet.load_wordnet.__wrapped__)
    scores = text_scores(["a dog"], ["a dog"], models=False)
    assert scores.summary().keys() == scores.variants.keys() == {"bleu1", "bleu4"}
    assert "wordnet-base" in scores.unavailable["meteor"]
    with pytest.raises(ReelError, match="WordNet"):
        wups(["dog"], [["cat"]], ["other"], 0)


def test_bertscore_is_the_bert_score_packages(tmp_path, monkeypatch):
    import bert_score

    # The package asks transformers 4 for a space before the text, and for an empty text's ids. Version 5 gives neither.
    tokenizer, encode = transformers.RobertaTokenizer, transformers.RobertaTokenizer.encode
    monkeypatch.setattr(
        tokenizer,
        "encode",
        lambda self, text, add_prefix_space, **rest: encode(self, " " * add_prefix_space + text, **rest),
    )
    monkeypatch.setattr(tokenizer, "build_inputs_with_special_tokens", lambda self, _: encode(self, ""), raising=False)
    monkeypatch.chdir(tmp_path)  # the package knows a model's layer and baseline by its name
    make_roberta("roberta-base", num_hidden_layers=11, max_position_embeddings=514, initializer_range=0.1)
    tokenizer.from_pretrained("roberta-base", model_max_length=512).save_pretrained("roberta-base")
    pairs = [
        *PAIRS,
        ("red circle", ""),
        (" ", "\n"),
        ("RED Circle", "red circle"),
        ("  the   red\tcircle \n", "the red circle ."),
        ("red </s> blue", "<s>"),
        ("café 猫", "cafe"),
        ("he said hello " * 200, "she said goodbye " * 300),
    ]
    predictions, references = map(list, zip(*pairs, strict=True))
    *_, expected = bert_score.score(predictions, references, "roberta-base", lang="en", rescale_with_baseline=True)
    scores = text_scores(predictions, references, bertscore_model="roberta-base", bleurt_model=".")
    assert scores.values["bertscore"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert "roberta-base" in scores.variants["bertscore"]


def test_bleurt_reads_the_reference_first(tiny_bleurt, tmp_path):
    folder, vocab, model = tiny_bleurt

    @torch.no_grad()
    def logit(first, second):
        a, b = (text.lower().replace(".", " .").split() for text in (first, second))
        ids = [vocab[word] for word in ["[CLS]", *a, "[SEP]", *b, "[SEP]"]]
        segments = [0] * (len(a) + 2) + [1] * (len(b) + 1)
        return float(model(torch.tensor([ids]), token_type_ids=torch.tensor([segments])).logits)

    scores = text_scores(PREDICTIONS, REFERENCES, bertscore_model=str(tmp_path), bleurt_model=folder)
    assert scores.values["bleurt"].tolist() == pytest.approx([logit(r, p) for p, r in PAIRS], abs=1e-4)
    assert scores.values["bleurt"][0] != pytest.approx(logit(*PAIRS[0]), abs=1e-2)
    assert "baseline" in scores.unavailable["bertscore"]


def test_a_checkpoint_without_a_scoring_layer_is_not_run_on_random_weights(tiny_bleurt, tmp_path):
    folder, _, model = tiny_bleurt
    model.bert.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    with pytest.raises(ReelError, match="no weights for classifier"):
        model_metrics.bleurt(PAIRS, str(tmp_path), "cpu")


def test_without_a_network_the_models_are_named_and_the_rest_comes(monkeypatch, capfd, tmp_path):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr("reelqa.common.hub._download", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    scores = text_scores(["a dog"], ["a dog"])
    assert scores.unavailable["bleurt"] == "cannot load the model Elron/bleurt-base-512: no route"
    assert "roberta-large" in scores.unavailable["bertscore"]
    assert scores.summary()["bleu1"] == pytest.approx(100)
    assert capfd.readouterr() == ("", "")
