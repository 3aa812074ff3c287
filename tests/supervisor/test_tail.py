from launcher.util.tail import CHUNK, Tail


def test_a_file_is_followed_from_before_it_exists_through_a_cut(tmp_path):
    log = tmp_path / "log"
    tail = Tail(log)
    assert tail.read() == b""
    log.write_bytes(b"." * CHUNK + b"one")
    assert list(tail.catch_up()) == [b"." * CHUNK, b"one"]
    with log.open("ab") as file:
        file.write(b"two")
    assert list(tail.catch_up()) == [b"two"]
    log.write_bytes(b"three")
    assert list(tail.catch_up()) == [b"three"]
