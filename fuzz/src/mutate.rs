//! Changes that keep most of an input's form.

use fastrand::Rng;

const ODD_NUMBERS: [&str; 8] =
    ["0", "1", "-1", "4294967296", "9223372036854775807", "-9223372036854775808", "18446744073709551615", "1e308"];

/// A word at the edge of some range, or any word.
pub fn odd_word(random: &mut Rng) -> u64 {
    let (any, bit) = (random.u64(..), 1 << random.u8(..64));
    random.choice([0, 1, u64::MAX, u64::MAX - 4095, bit, bit - 1, any % bit, any]).unwrap()
}

/// Overwrites a field near a byte that is not zero, since padding is rarely looked at.
pub fn fields(input: &[u8], random: &mut Rng) -> Vec<u8> {
    let (mut bytes, width) = (input.to_vec(), 1 << random.u8(..4));
    // Headers come first, and get more than their share.
    let from = random.usize(..bytes.len()) >> random.u8(..6);
    let near = from + bytes[from..].iter().position(|&byte| byte != 0).unwrap_or(0);
    let field = bytes.iter_mut().skip((near + random.usize(..16)) / width * width).take(width);
    field.zip(odd_word(random).to_le_bytes()).for_each(|(byte, new)| *byte = new);
    bytes
}

/// Changes a word, a number, a line, or the value after a ` = `.
pub fn text(input: &[u8], random: &mut Rng) -> Vec<u8> {
    let odd = ["1 << 63 ", "0xffffffff ", "&", "*", "(", "[", "{", "\"", "\n", "é", "object ", "i ", "`", "::", "null"];
    let text = String::from_utf8_lossy(input);
    let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let pieces = text.split_inclusive(|letter| !is_in_word(letter));
    let apart =
        pieces.flat_map(|piece| <[_; 2]>::from(piece.split_at(piece.trim_end_matches(|it| !is_in_word(it)).len())));
    let mut words: Vec<_> = apart.filter(|word| !word.is_empty()).collect();
    let mut lines: Vec<_> = text.split_inclusive('\n').collect();
    let (word, line) = (random.usize(..words.len()), random.usize(..lines.len()));
    let number = random.choice(ODD_NUMBERS).unwrap();
    match random.u8(..8) {
        0 => words[word] = random.choice(odd).unwrap(),
        1 => words[word] = words[random.usize(..words.len())],
        2 | 3 => words[word..].iter_mut().filter(|it| it.parse::<u64>().is_ok()).take(1).for_each(|it| *it = number),
        4 => {
            lines.remove(line);
            words = lines;
        }
        choice => {
            let other = lines[random.usize(..lines.len())];
            words = match (lines[line].split_once(" = "), other.split_once(" = ")) {
                (Some((key, _)), Some((_, value))) if choice == 5 => vec![key, " = ", value],
                (Some((key, _)), _) => vec![key, " = '", number, "'\n"],
                _ => vec![other, lines[line]],
            };
            words = [&lines[..line], &words, &lines[line + 1..]].concat();
        }
    }
    words.concat().into()
}
