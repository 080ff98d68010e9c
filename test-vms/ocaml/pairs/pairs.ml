external tagged : string -> string * int = "pairs_tagged"

let () =
  let wrong = ref 0 in
  for n = 1 to 200_000 do
    let text = string_of_int n in
    if fst (tagged text) != text then incr wrong
  done;
  Printf.printf "%d wrong\n" !wrong
