(* Works the stubs of zarith, ctypes, cryptokit, lwt, pcre and zip: sound ROUNDS FOLDER. It prints a digest of each one's
   results. *)

let zarith round =
  let big = Z.pow (Z.of_int (round + 2)) 200 and prime = Z.nextprime (Z.shift_left Z.one 100) in
  let quotient, rest = Z.div_rem (Z.mul big big) prime in
  let gcd, s, _ = Z.gcdext big prime in
  let ratio = Q.add (Q.make big prime) (Q.of_ints 1 round) in
  let numbers = [ quotient; rest; gcd; s; Z.powm big rest prime; Z.sqrt big; Z.of_bits (Z.to_bits (Z.logxor big rest)) ] in
  Q.to_string ratio :: List.map Z.to_string numbers

let ctypes round =
  let open Ctypes in
  let comparison = Foreign.funptr (ptr int @-> ptr int @-> returning int) in
  let qsort = Foreign.foreign "qsort" (ptr int @-> size_t @-> size_t @-> comparison @-> returning void) in
  let strchr = Foreign.foreign "strchr" (ptr char @-> int @-> returning string) in
  let numbers = CArray.of_list int [ 5; round; 3; 9 ] and text = CArray.of_string ("round " ^ string_of_int round) in
  let size = Unsigned.Size_t.of_int in
  qsort (CArray.start numbers) (size 4) (size (sizeof int)) (fun a b -> compare !@a !@b);
  let tail = strchr (CArray.start text) (Char.code ' ') in
  ignore (Sys.opaque_identity text);
  tail :: List.map string_of_int (CArray.to_list numbers)

let cryptokit round =
  let open Cryptokit in
  let text = String.make (100 + round) 'x' and key = String.make 16 (Char.chr (round land 255)) in
  let cipher direction = Cipher.aes ~pad:Padding.length key direction in
  let secret = transform_string (cipher Encrypt) text in
  [
    hash_string (Hash.sha256 ()) text;
    hash_string (Hash.sha3 256) text;
    hash_string (MAC.hmac_sha512 key) text;
    transform_string (cipher Decrypt) secret;
    transform_string (Zlib.uncompress ()) (transform_string (Zlib.compress ()) secret);
  ]

let lwt folder round =
  let open Lwt.Syntax in
  let path = Filename.concat folder "lwt" and text = "line " ^ string_of_int round in
  Lwt_main.run
    (let* () = Lwt_io.with_file ~mode:Output path (fun file -> Lwt_io.write_line file text) in
     let* stat = Lwt_unix.stat path in
     let* line = Lwt_io.with_file ~mode:Input path Lwt_io.read_line in
     let input, output = Lwt_io.pipe () in
     let* () = Lwt_io.write_line output line in
     let* () = Lwt_io.close output in
     let* echo = Lwt_io.read_line input in
     let+ () = Lwt_io.close input in
     [ string_of_int stat.st_size; echo ])

let pcre round =
  let line = String.concat " " (List.init 5 (fun n -> Printf.sprintf "word%d=%d" n (n * round))) in
  let rex = Pcre.regexp (String.concat "" [ "(?<name>[a-z]+)"; "([0-9]+)=([0-9]*)" ]) in
  (Pcre.replace ~rex ~templ:"$3:$1" line :: Pcre.split ~pat:"[ =]" line)
  @ Array.to_list (Pcre.names rex)
  @ Array.to_list (Pcre.extract ~rex line)

let zip folder round =
  let path = Filename.concat folder "archive.zip" in
  let output = Zip.open_out path in
  Zip.add_entry (String.init (3000 + round) (fun n -> Char.chr (n mod 61))) output "entry";
  Zip.close_out output;
  let input = Zip.open_in path in
  let contents = List.map (Zip.read_entry input) (Zip.entries input) in
  Zip.close_in input;
  contents

let () =
  let rounds = List.init (int_of_string Sys.argv.(1)) succ and folder = Sys.argv.(2) in
  let digest work = Digest.to_hex (Digest.string (String.concat "\n" (List.concat_map work rounds))) in
  List.iter (fun work -> print_endline (digest work)) [ zarith; ctypes; cryptokit; lwt folder; pcre; zip folder ]
