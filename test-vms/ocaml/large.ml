(* `large BLOCKS` keeps about that many blocks, prints "ready", and ends with its input. *)

module Ints = Map.Make (Int)

type account = { mutable balance : int; name : string; scores : int list; rate : float option; a : int; b : int; c : int }

(* With its node in the map, each account is six blocks. *)
let account (id : int) : account =
  { balance = id; name = string_of_int id; scores = [ id ]; rate = Some (float id); a = 0; b = 0; c = 0 }

let accounts : account Ints.t =
  Seq.fold_left (fun map id -> Ints.add id (account id) map) Ints.empty (Seq.init (int_of_string Sys.argv.(1) / 6) Fun.id)

let () =
  print_endline "ready";
  ignore (In_channel.input_all stdin);
  ignore (Sys.opaque_identity accounts)
