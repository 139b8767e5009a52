from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_atlas.data import TrajectoryDataModule
from lightning_atlas.errors import AtlasWarning, InputError

av = pytest.importorskip("av")
NOISE = np.random.default_rng(0).integers(256, size=(100, 32, 32, 3), dtype=np.uint8)


def write(path, images, codec="ffv1", stored="gray", given="gray", ticks=None, shown=None):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate=25, pix_fmt=stored, gop_size=10)
        stream.height, stream.width = images[0].shape[:2]
        if shown:
            if not hasattr(stream, "set_display_rotation"):
                pytest.skip("this PyAV cannot write a rotation")
            stream.set_display_rotation(shown[0], hflip=shown[1], vflip=shown[2])
        for tick, image in zip(ticks or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=given)
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def clock(ticks):
    return [np.full((16, 16), tick, np.uint8) for tick in ticks]


def everything(data):
    data.setup("predict")
    return torch.cat([inputs for inputs, _, _ in data.prediction_batches()]).numpy()


def test_a_pattern_chooses_among_videos(tmp_path):
    for number, episode in enumerate(NOISE.reshape(4, 25, 32, 32, 3)):
        name = f"take{number}_{['front', 'side'][number % 2]}.avi"
        write(tmp_path / name, episode, "png", "rgb24", "rgb24")
    data = TrajectoryDataModule(path=tmp_path / "*_side.avi", image_size=32, grey=False)
    sides = NOISE.reshape(4, 25, 32, 32, 3)[1::2].reshape(50, 32, 32, 3)
    assert np.array_equal(everything(data), sides.transpose(0, 3, 1, 2))


def test_a_folder_of_videos_in_natural_order(tmp_path):
    for number, episode in enumerate(NOISE.reshape(4, 25, 32, 32, 3), 8):
        write(tmp_path / f"take{number}.avi", episode, "png", "rgb24", "rgb24")
    (tmp_path / "notes.txt").touch()
    with pytest.warns(AtlasWarning, match="notes.txt"):
        frames = everything(TrajectoryDataModule(path=tmp_path, image_size=32, grey=False))
    assert np.array_equal(frames, NOISE.transpose(0, 3, 1, 2))
    (tmp_path / "notes.txt").rename(tmp_path / "cut.mp4")
    with pytest.raises(InputError, match=r"Cannot read .*cut\.mp4"):
        TrajectoryDataModule(path=tmp_path).setup()


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_a_video_is_turned_and_then_mirrored_as_it_states(tmp_path, turns, hflip, vflip):
    stored = NOISE[0, :16, :, 0]
    path = write(tmp_path / "a.mov", [stored], "png", shown=(90 * turns, hflip, vflip))
    shown = np.rot90(stored, turns)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    data = TrajectoryDataModule(path=path, image_size=shown.shape)
    assert np.array_equal(data.prediction_batches()[0][0][0, 0], shown)


def test_ten_bits_in_sixteen_keep_their_levels(tmp_path):
    ramp = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    path = write(tmp_path / "a.avi", [ramp], "ffv1", "gray16le", "gray16le")
    frame = everything(TrajectoryDataModule(path=path, image_size=32))[0, 0]
    assert np.abs(frame - ramp / 1023 * 255).max() < 0.6


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_no_stack_or_pair_spans_a_stall(tmp_path, suffix):
    ticks = [*range(60), *range(60, 80, 2), *range(120, 200)]
    path = write(tmp_path / f"a.{suffix}", clock(ticks), ticks=ticks)
    data = TrajectoryDataModule(path=path, frame_stack=2, image_size=1)
    for split in ("train", "val", "test"):
        anchor, positive = (view.int().squeeze() for view in data.pair_batches(split, 999)[0])
        assert (positive[:, 1] - anchor[:, 1] == 2).all()
        assert (anchor.diff() <= 1).all()
    _, names, rows = data.prediction_batches()[0]
    assert (set(names), rows.tolist()) == ({path.name}, list(range(len(ticks))))


@pytest.mark.parametrize("length", range(60, 64))
def test_an_avi_whose_frames_are_stored_out_of_order_has_no_breaks(tmp_path, length):
    images = np.tile(np.arange(64, dtype=np.uint8), (length, 64, 1))
    for tick, image in enumerate(images):
        image[:16, tick] = 255
    data = TrajectoryDataModule(path=write(tmp_path / "a.avi", images, "libx264", "yuv420p"))
    assert data.source.lengths.tolist() == [length]
    assert everything(data)[:, 0, 8].argmax(1).tolist() == list(range(length))
    assert data.state_dict()["rate"] == 25


@pytest.mark.parametrize("hole", [False, True])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")]
)
def test_a_cut_or_holed_video_is_refused(tmp_path, name, codec, hole):
    path = write(tmp_path / name, NOISE, codec, "yuv420p", "rgb24")
    assert len(everything(TrajectoryDataModule(path=path))) == 100
    whole = path.read_bytes()
    half, tenth = len(whole) // 2, len(whole) // 10
    path.write_bytes(whole[:half] + hole * (bytes(tenth) + whole[half + tenth :]))
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        TrajectoryDataModule(path=path).setup()
    assert av.logging.get_level() is None


def test_a_video_takes_its_labels_from_the_table_beside_it(tmp_path):
    path, table = write(tmp_path / "a.mkv", clock(range(100))), tmp_path / "a.csv"
    rows = [f"{i + 1};{i},5;{['odd', '', 'even'][i % 3]}\n" for i in range(100)]
    table.write_text("frame;height;kind\n" + "".join(rows))
    data = TrajectoryDataModule(path=path, image_size=1)
    variables = [(v.name, v.classes) for v in data.label_variables()]
    assert variables == [("height", ()), ("kind", ("even", "odd"))]
    frames, labels = data.labelled_batches("test")[0]
    assert labels[:, 0].equal(frames.flatten().double() + 0.5)
    assert (labels[:, 1] == 1).equal(frames.flatten() % 3 == 0)
    for kept, message in [(rows[1:], "has 99 values"), (rows[::-1], "in the order of frame")]:
        table.write_text("frame;height;kind\n" + "".join(kept))
        with pytest.raises(InputError, match=message):
            TrajectoryDataModule(path=path).setup()


def test_a_flag_in_the_table_beside_a_video_ends_an_episode(tmp_path):
    path = write(tmp_path / "a.mkv", clock(range(6)))
    path.with_suffix(".csv").write_text("x,done\n" + "1,False\n2,False\n3,True\n" * 2)
    assert TrajectoryDataModule(path=path, image_size=1).source.lengths.tolist() == [3, 3]


def test_videos_stay_with_the_subject_that_the_title_of_their_table_names(tmp_path):
    for number in range(12):
        path = write(tmp_path / f"{number}.mkv", clock(range(6 * number, 6 * number + 6)))
        path.with_suffix(".csv").write_text(f"# participant: P{number % 4}\nx\n" + "1\n2\n" * 3)
    budget = TrajectoryDataModule(path=tmp_path, image_size=1).budget()
    assert (budget["test_groups"], budget["test_episodes"], budget["labels"]) == (["P3"], 3, ["x"])


def test_no_stack_spans_two_episodes_that_the_table_beside_a_video_names(tmp_path):
    path = write(tmp_path / "a.mkv", clock(range(6)))
    path.with_suffix(".csv").write_text("episode\n0\n0\n0\n1\n1\n1\n")
    stacks = everything(TrajectoryDataModule(path=path, frame_stack=2, image_size=1))
    assert stacks[:, 0].ravel().tolist() == [0, 0, 1, 3, 3, 4]


def test_stacks_of_videos_at_different_frame_rates_are_refused(tmp_path):
    quick = write(tmp_path / "quick.mkv", clock(range(60)))
    slow = write(tmp_path / "slow.mkv", clock(range(99, 159)), ticks=range(0, 120, 2))
    assert len(everything(TrajectoryDataModule(path=tmp_path))) == 120
    with pytest.raises(InputError, match=r"quick.mkv has 25 frames a second, and slow.mkv has 12"):
        TrajectoryDataModule(path=tmp_path, frame_stack=2).setup()
    later = TrajectoryDataModule(path=slow, frame_stack=2)
    later.load_state_dict(TrajectoryDataModule(path=quick, frame_stack=2).state_dict())
    with pytest.raises(InputError, match="the checkpoint has 25 frames a second"):
        later.setup()


def test_rows_of_bare_separators_below_numbered_frames_are_no_frames(tmp_path):
    path = write(tmp_path / "a.mkv", clock(range(20)))
    rows = "".join(f"{frame},{frame / 4},{int(frame == 7)}\n" for frame in range(20))
    (tmp_path / "a.csv").write_text(f"frame,height,done\n{rows},,\n,,\n")
    data = TrajectoryDataModule(path=path)
    assert data.source.lengths.tolist() == [8, 12]
    assert data.label_table.values[:, 0].tolist() == [frame / 4 for frame in range(20)]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("coords", "{}"),
        ("time", "{}.5"),
        ("png", "a{}.png"),
        ("taken", "2024-01-01 1:00:00.{:02}"),
    ],
)
def test_what_identifies_frames_is_no_default_label_and_na_is_no_class(tmp_path, name, cell):
    path = write(tmp_path / "a.mkv", clock(range(99)))
    rows = [f"{cell.format(i)},{['odd', 'NA', 'even'][i % 3]}\n" for i in range(99)]
    (tmp_path / "a.csv").write_text(f"{name},kind\n" + "".join(rows))
    variables = TrajectoryDataModule(path=path).label_variables()
    assert [(v.name, v.classes) for v in variables] == [("kind", ("even", "odd"))]
    assert TrajectoryDataModule(path=path, labels=name).label_variables()[0].name == name


def test_a_label_with_thousands_separators_is_refused_and_not_dropped(tmp_path):
    path = write(tmp_path / "a.mkv", clock(range(99)))
    rows = [f'"{900.5 + 3 * i:,}",{i % 2}\n' for i in range(99)]
    (tmp_path / "a.csv").write_text("x,kind\n" + "".join(rows))
    with pytest.raises(InputError, match="'x' needs numbers"):
        TrajectoryDataModule(path=path).label_variables()


@pytest.mark.parametrize("codec", ["mpeg1video", "mpeg2video"])
def test_a_program_stream_that_ends_within_a_packet_is_refused(tmp_path, codec):
    path = write(tmp_path / "a.mpg", clock(range(250)), codec, "yuv420p")
    assert len(everything(TrajectoryDataModule(path=path))) == 250
    whole = path.read_bytes()
    for size in range(1000, 1100, 10):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"Cannot read .*a\.mpg"):
            TrajectoryDataModule(path=path).setup("predict")


def write_gif(path, rate):
    first, *others = map(Image.fromarray, NOISE[..., 0])
    delays = 10 * np.diff((np.arange(101) * 100 / rate).round())
    first.save(path, save_all=True, append_images=others, duration=delays.tolist())
    return path


@pytest.mark.parametrize("rate", [24, 30, 40, 60, 75])
def test_a_gif_keeps_its_rate_though_its_delays_are_rounded(tmp_path, rate):
    data = TrajectoryDataModule(path=write_gif(tmp_path / "a.gif", rate), frame_stack=2)
    assert data.source.lengths.tolist() == [100]
    assert data.state_dict()["rate"] == pytest.approx(rate, rel=0.01)


def test_a_gif_with_a_hole_is_refused(tmp_path):
    whole = (path := write_gif(tmp_path / "a.gif", 25)).read_bytes()
    for start in range(len(whole) // 2, len(whole) // 2 + 2000, 100):
        path.write_bytes(whole[:start] + bytes(4096) + whole[start + 4096 :])
        with pytest.raises(InputError, match=r"Cannot read .*a\.gif"):
            TrajectoryDataModule(path=path).setup("predict")
