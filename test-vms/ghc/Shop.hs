{-# LANGUAGE CApiFFI #-}
{-# LANGUAGE MagicHash #-}
{-# LANGUAGE UnboxedTuples #-}

-- | The subject of the tests. It takes an order on each line, and answers each with one line.
module Main (main, catalog, toil) where

import Control.Concurrent
import Control.Concurrent.STM
import Control.Exception
import Control.Monad
import Data.Array.IO (IOArray, getElems, newArray, newListArray, readArray, writeArray)
import qualified Data.ByteString as Bytes
import Data.IORef
import qualified Data.IntMap as IntMap
import Data.List (foldl')
import qualified Data.Map as Map
import qualified Data.Set as Set
import qualified Data.Text as Text
import Foreign (newStablePtr, nullPtr)
import Foreign.C (CInt (..), CString, withCString)
import GHC.Compact (compact, getCompact)
import GHC.Conc (ThreadStatus (..), par, threadStatus)
import GHC.Exts hiding (Item)
import GHC.IO (IO (..), unsafePerformIO)
import System.IO
import System.Mem (performMajorGC, performMinorGC)
import System.Mem.Weak (Weak, deRefWeak, mkWeak)

-- | Its stock, its label and its number.
data Item = Item !(IORef Int) String !Int | Dropped

-- | Each is held in one way alone.
data Token = Token !Int !Int

data Entry = Entry !Int String

data Index = Index !(Map.Map String (Map.Map Int Token)) !(Set.Set Int) !(IntMap.IntMap Int)

data Tree = Leaf | Node !Tree !Tree !Int

-- | Holds a value, evaluated or not.
data Box = Box Any !Int

data Shop = Shop
  { items :: IOArray Int Item,
    kept :: IORef [Box],
    workers :: IORef [ThreadId],
    weaks :: IORef [Weak Token]
  }

foreign import capi unsafe "stdio.h dprintf" printWord :: CInt -> CString -> Word -> IO ()

foreign import capi unsafe "stdio.h fflush" flushFiles :: Ptr () -> IO ()

-- | Prints a value's address, and allocates so little that no collection makes that stale.
printAddress :: a -> IO ()
printAddress value = do
  word <- IO (\s -> case anyToAddr# value s of (# t, a #) -> (# t, W# (and# (int2Word# (addr2Int# a)) (not# 7##)) #))
  printWord 1 (Ptr "0x%lx "#) word
{-# NOINLINE printAddress #-}

say :: String -> IO ()
say text = withCString text (\format -> printWord 1 format 0)

catalog :: [Entry]
catalog = [Entry n (show n) | n <- [1 .. 300]]
{-# NOINLINE catalog #-}

-- | The compiler cannot see through it, so what is made of its result is made at run time.
opaque :: a -> IO a
opaque = pure
{-# NOINLINE opaque #-}

token :: Int -> IO Token
token n = opaque n >>= \m -> evaluate (Token m m)
{-# NOINLINE token #-}

keep :: Shop -> a -> IO ()
keep shop value = modifyIORef' (kept shop) (Box (unsafeCoerce# value) 0 :)

makeItem :: Int -> IO Item
makeItem n = do
  stock <- newIORef 0
  let label = "item " ++ show n
  evaluate (foldl' (flip seq) () label `seq` Item stock label n)

tree :: Int -> Int -> Tree
tree _ 0 = Leaf
tree first size = Node (tree first half) (tree (first + half + 1) (size - half - 1)) (first + half)
  where
    half = size `div` 2

-- | A byte array and a small array, each cut short in place once it is old.
shrunk :: Shop -> IO ()
shrunk shop = IO $ \s0 -> case newByteArray# 800# s0 of
  (# s1, bytes #) -> case newSmallArray# 100# shop s1 of
    (# s2, small #) ->
      let IO rest = do
            keep shop (IO (\s -> (# touch# small (touch# bytes s), () #)))
            performMajorGC >> performMajorGC
            IO (\s -> (# shrinkSmallMutableArray# small 3# (shrinkMutableByteArray# bytes 20# s), () #))
       in rest s2

-- | Starts a thread, and waits until it blocks.
park :: Shop -> IO () -> IO ()
park shop action = do
  thread <- forkIO action
  keep shop thread
  let wait = threadStatus thread >>= \status -> when (status == ThreadRunning) (yield >> wait)
  wait

-- | Recurses to a depth, and runs an action there.
deep :: Int -> IO () -> IO Int
deep 0 action = 0 <$ action
deep n action = deep (n - 1) action >>= \depth -> opaque $! depth + n

-- | One round of work, which makes closures of nearly every kind and drops them.
toil :: TVar Int -> IOArray Int [Int] -> Int -> IO ()
toil counter old n = do
  let table = Map.fromList [(key, show (key * n)) | key <- [1 .. 200 + n `mod` 50]]
      total = sum (map length (Map.elems table))
      (small, large) = span (< 90) [n `mod` 7 .. 400]
  _ <- evaluate (total `par` length small + sum large + total)
  writeArray old (n `mod` 600) (take 5 [n ..])
  readArray old (n * 7 `mod` 600) >>= evaluate . sum >>= \value -> atomically (modifyTVar' counter (+ value))
  _ <- evaluate (Text.length (Text.filter (/= '1') (Text.pack (show (product [1 .. toInteger (n `mod` 90)])))))
  _ <- evaluate (Bytes.length (Bytes.concat [Bytes.replicate size 1 | size <- [n `mod` 40, 300, n `mod` 5000]]))
  _ <- deep (n `mod` 9 * 700) (pure ())
  _ <- try (evaluate (foldr (\x rest -> x `div` (x - 50) + rest) n [1 .. 99])) :: IO (Either ArithException Int)
  functions <- opaque [\a b -> a * b + n, (+)]
  mapM_ (\function -> opaque (function n) >>= \partial -> evaluate (partial (partial 2))) functions
  box <- newEmptyMVar
  _ <- mkWeak box table (Just (atomically (modifyTVar' counter (+ 1))))
  helper <- forkIO (evaluate (length (show table)) >>= putMVar box >> void (evaluate (length (show [n .. n + 900]))))
  _ <- takeMVar box
  killThread helper
{-# NOINLINE toil #-}

-- | Holds tokens 1 to 4: on a stack, by a stable pointer, by a live key and by a dead one.
holdTokens :: Shop -> IO ()
holdTokens shop = do
  gate <- newEmptyMVar
  keep shop gate
  park shop (token 1 >>= \held -> takeMVar gate >> printAddress held)
  _ <- token 2 >>= newStablePtr
  key <- token 0
  keep shop key
  made <- sequence [token 3 >>= \value -> mkWeak key value Nothing, join (mkWeak <$> token 0 <*> token 4 <*> pure Nothing)]
  writeIORef (weaks shop) made

-- | Threads that wait for an MVar under a deep stack, in a transaction, and for a thunk that another evaluates.
parkThreads :: Shop -> IO ()
parkThreads shop = do
  gate <- newEmptyMVar
  flag <- newTVarIO False
  keep shop (gate, flag)
  park shop (void (deep 20000 (readMVar gate)))
  park shop (atomically (readTVar flag >>= check))
  shared <- opaque (unsafePerformIO (readMVar gate))
  replicateM_ 2 (park shop (evaluate shared))

obey :: Shop -> [String] -> IO ()
obey shop order = case order of
  ["make"] -> forM_ [0 .. 999] (\n -> makeItem n >>= writeArray (items shop) n)
  ["drop", step] -> forM_ [0, read step .. 999] (\n -> writeArray (items shop) n Dropped)
  ["addresses"] -> getElems (items shop) >>= mapM_ (\item -> case item of Dropped -> say "0x0 "; _ -> printAddress item)
  ["restock", n, stock] -> readArray (items shop) (read n) >>= \item -> forM_ [ref | Item ref _ _ <- [item]] (\ref -> writeIORef ref $! read stock)
  ["minor"] -> performMinorGC
  ["major"] -> performMajorGC
  ["flush"] -> flushFiles nullPtr
  ["catalog", count] -> void (evaluate (sum [n + length name | Entry n name <- take (read count) catalog]))
  ["tokens"] -> holdTokens shop
  ["weaks"] -> readIORef (weaks shop) >>= mapM_ (deRefWeak >=> maybe (say "0x0 ") printAddress)
  ["park"] -> parkThreads shop
  ["shrink"] -> shrunk shop
  ["tree", size] -> evaluate (tree 0 (read size)) >>= keep shop
  ["ledger", size] -> do
    let add entries n = let name = show n in length name `seq` Map.insert n (Entry n name) entries
    ledger <- evaluate (foldl' add Map.empty [1 .. read size])
    _ <- evaluate (foldl' (flip seq) () ledger)
    keep shop ledger
  "index" : numbers -> do
    let keys = map read numbers
    inner <- mapM (\key -> (,) key <$> token key) keys >>= evaluate . Map.fromList
    let name = "all " ++ show (length keys)
    _ <- evaluate (foldl' (flip seq) () name)
    evaluate (Index (Map.fromList [("none", Map.empty), (name, inner)]) (Set.fromList keys) (IntMap.fromList (zip keys keys))) >>= keep shop
  ["sums", count] -> evaluate (foldl' (\sums n -> Map.insertWith (+) (n `mod` 100) n sums) Map.empty [1 .. read count :: Int]) >>= keep shop
  ["wait", count] -> newEmptyMVar >>= \gate -> keep shop gate >> replicateM_ (read count) (forkIO (takeMVar gate)) >> yield
  ["region", size] -> compact (tree 0 (read size)) >>= keep shop . getCompact
  ["thunks", count] -> do
    made <- forM [1 .. read count :: Int] (\n -> opaque (length (show n) + n + length order))
    newListArray (1, length made) made >>= (keep shop :: IOArray Int Int -> IO ())
    performMajorGC >> performMajorGC
    mapM_ evaluate (take (length made `div` 2) made)
  ["pin", count, step] -> forM_ [1 .. read count :: Int] $ \n -> do
    bytes <- evaluate (Bytes.replicate 48 (fromIntegral n))
    when (n `mod` read step == 0) (keep shop bytes)
  ["toil"] -> do
    (counter, old) <- (,) <$> newTVarIO 0 <*> newArray (0, 599) []
    worker <- forkIO (mapM_ (toil counter old) (iterate (+ 1) (length order)))
    modifyIORef (workers shop) (worker :)
  ["yield"] -> yield
  ["rest"] -> readIORef (workers shop) >>= mapM_ killThread
  ["forget"] -> writeIORef (kept shop) []
  _ -> fail ("no such order: " ++ unwords order)

main :: IO ()
main = do
  shop <- Shop <$> newArray (0, 999) Dropped <*> newIORef [] <*> newIORef [] <*> newIORef []
  say "ready\n"
  let serve = isEOF >>= \ended -> unless ended (getLine >>= obey shop . words >> say "done\n" >> serve)
  serve
