(* Calls stubs from several domains or threads at once, which come and go. *)

external pair : string -> string * string = "stub_pair"
external twice : (unit -> unit) -> int array -> int = "stub_twice"
external put : Unix.file_descr -> string -> int = "stub_put"

let null = Unix.openfile "/dev/null" [ O_WRONLY ] 0

let job () =
  for n = 1 to 8 do
    let text = string_of_int n in
    assert (twice (fun () -> assert (fst (pair (string_of_int n)) = text)) [| n; n |] = 2 * n);
    assert (put null text = String.length text)
  done

let () =
  for _ = 1 to 3 do
    List.iter (fun join -> join ()) (List.init 3 (fun _ -> Parallel.spawn job))
  done;
  print_endline "all joined"
